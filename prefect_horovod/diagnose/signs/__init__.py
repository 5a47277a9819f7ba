"""The table of signs. Where two of one weight match a line, the earlier row wins."""

from prefect_horovod.diagnose.signs import endings, gpu, launch, network, resources, toolchain, training

TABLE = tuple(
    sign
    for family in (resources, gpu, launch, toolchain, training, network, endings)
    for sign in family.SIGNS
)
