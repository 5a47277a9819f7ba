"""Programs, packages and builds that are missing or don't fit."""

from prefect_horovod.diagnose.signs.signature import Signature, Weight

MISSING_PROGRAM = Signature(
    "toolchain",
    "a program or script is missing or can't be run",
    "Install it at the same path on every host, and check PATH and the working directory in a "
    "non-interactive shell: `ssh HOST which PROGRAM`.",
    """
    {orted|prted|hydra_pmi_proxy|pmi_proxy|hydra_bstrap_proxy}: {command not found|not found|no such file}
    {mpirun|mpiexec|horovodrun|torchrun|python|python3}: {command not found|not found}
    command not found: {orted|prted|mpirun|python|python3}
    {python|python3|python3.{n}|python2.{n}}: no module named
    {python|python3|mpirun|horovodrun}: no such file or directory
    FileNotFoundError*no such file or directory: '{mpirun|mpiexec|ssh|python|nvcc}'
    executable file not found in
    failed to exec*no such file
    cannot execute{ binary file|: required file not found}
    the executable "orted" in
    can't open file
    unable to find the specified executable * NOTE: * Node: {host}
    unable to {find|launch} the specified application * Node: {host}
    unable to {find|launch} the specified {executable|application}
    could not {access or execute|find} an executable
    unable to change to the {requested|specified} working directory
    unable to change wdir to
    change to the specified working directory
    couldn't chdir to
    {bash|sh}: *cd: *{no such file|can't cd}
    via the "execve" system call but
    execvp error on file
    execvp error (
    execve(): *{no such file|permission denied}
    env: *python*no such file or directory
    bad interpreter
    {orted|prted|hydra_pmi_proxy|python|python3}: permission denied$
    exec format error
    {debug1: exit status|daemon died unexpectedly with status} 127
    horovod does not find an installed MPI
    neither MPI nor Gloo support has been built
    was unable to find * {mpirun|ssh|rsh} * in your PATH
    parameter "plm_rsh_agent" was set to a path
    """,
)

MISSING_PACKAGE = Signature(
    "toolchain",
    "a package or library is missing or doesn't fit",
    "Install the same versions on every host, and make sure that the ranks get that environment: its "
    "Python, PATH and LD_LIBRARY_PATH.",
    """
    {ModuleNotFoundError|ImportError|PackageNotFoundError|DistributionNotFound}:
    no module named
    cannot open shared object file
    undefined symbol
    """,
    printed=Weight.HINT,
)

NO_MPIRUN = Signature(
    "toolchain",
    "the job uses MPI, but the hosts have no mpirun on the PATH",
    "Put mpirun on the PATH with --setup, or name it with --mpirun. If the job only imports MPI and needs "
    "none, give --launcher direct.",
    "prefect-horovod-found-no-mpirun",
    Weight.ROOT,
    local=False,
)
"""Without mpirun, ranks get this text as the name of an MPI component, so that MPI_Init fails and says it."""

SIGNS = (
    NO_MPIRUN,
    MISSING_PROGRAM,
    Signature(
        "toolchain",
        "Horovod wasn't built for this framework, MPI or NCCL",
        "Install the framework first, then reinstall Horovod with `pip install --no-cache-dir horovod` and "
        "HOROVOD_WITH_MPI=1 and the framework's own HOROVOD_WITH_ variable set.",
        """
        extension horovod.* has not been built
        HorovodVersionMismatchError
        framework * installed with version * but found version
        {MPI|Gloo|NCCL} support has not been built
        Horovod {MPI|Gloo} is not enabled
        Horovod has not been built with
        MPI does not support multi-threading
        Horovod * {was not|wasn't|not} {built|compiled} with
        mpi_lib*{undefined symbol|cannot open shared object}
        """,
    ),
    MISSING_PACKAGE,
    Signature(
        "toolchain",
        MISSING_PACKAGE.summary,
        MISSING_PACKAGE.fix,
        """
        error while loading shared libraries
        symbol lookup error
        version *{GLIBC|GLIBCXX|CXXABI}_* not found
        module 'numpy' has no attribute
        numpy.{dtype|ndarray|ufunc} size changed
        descriptors {cannot|cannot not} be created directly
        cannot load MPI library
        library not loaded:
        unable to load any of *libcudnn
        a module that was compiled using NumPy 1.x
        module compiled against API version
        error while finding module specification
        module 'tensorflow' has no attribute
        {pkg_resources.|}{VersionConflict|ContextualVersionConflict}:
        operator torchvision::nms does not exist
        loaded runtime CuDNN library
        cuDNN version incompatibility
        could not load library libcudnn
        {DNN library|libdevice} {is |}not found
        CUDA_HOME {does not exist|environment variable is not set}
        ninja is required to load
        error building extension
        """,
    ),
    Signature(
        "toolchain",
        "the framework wasn't built for this machine",
        "Install a build that fits the hosts' GPUs, CUDA version and processors.",
        """
        no kernel image is available
        CUDA_ERROR_{NO_BINARY_FOR_GPU|UNSUPPORTED_PTX_VERSION}
        invalid device function
        PTX was compiled with an unsupported toolchain
        {cudaErrorNoKernelImageForDevice|CUDA_ERROR_INVALID_PTX}
        not compiled with {CUDA|GPU} support
        please compile with CUDA enabled
        operator * is not implemented for GPU
        torch not compiled with CUDA enabled
        distributed package doesn't have {NCCL|MPI} built in
        compile with USE_CUDA=1
        MXNetError*GPU is not enabled
        library was compiled to use * instructions, but these aren't available
        detected CUDA version * mismatches
        """,
    ),
    Signature(
        "toolchain",
        "the MPI installations don't fit each other or the command line",
        "Use one MPI, at one version, on every host and for the build of Horovod or mpi4py.",
        """
        different version of Open MPI
        Open MPI detected a mismatch in
        ORTE_ERROR_LOG: {data unpack|pack data mismatch}
        PMIX ERROR: {UNPACK-PAST-END|UNPACK-INADEQUATE-SPACE|PACK-MISMATCH}
        OMPI was not built with SLURM's PMI support
        OMPI was not built with SLURM support
        an unrecognized option was included on the
        no executable was specified on the
        could not find anything to do
        no components were able to be opened in the
        OPAL ERROR: not initialized in file *pmix
        PMI2_Init failed to {intialize|initialize}
        the application appears to have been direct launched using
        no available launching agents were found
        detected multiple instances of an MCA param
        the user requested CUDA support with the
        PML * cannot be selected
        selected pml * but peer * selected pml
        {horovodrun|torchrun}: error:
        was built {with|against} * MPI * but
        suspicious MPI execution environment
        {mpirun|mpiexec|prterun}*{unknown option|unrecognized argument|unrecognized option}
        match_arg*unrecognized argument
        [mpiexec@*error parsing parameters
        the call to pmix_init_server() failed
        policy is not recognized:
        has detected an attempt to run as root
        a requested component was not found, or was unable to be opened
        """,
        local=False,
    ),
    Signature(
        "toolchain",
        "EFA's library ended a rank because it forked",
        "Set FI_EFA_FORK_SAFE=1 for all ranks, or start loaders with `spawn`.",
        "Libfabric EFA provider is operating in",
    ),
    Signature(
        "toolchain",
        "a program or library is missing",
        "Install it on every host, and check PATH and LD_LIBRARY_PATH in a non-interactive shell.",
        ": command not found\n sh: {n}: *: not found",
        Weight.HINT,
    ),
)
