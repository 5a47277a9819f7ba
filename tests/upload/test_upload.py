import os
import random

import pytest

from prefect_horovod.model.checkpoints import Checkpoints
from prefect_horovod.model.errors import BadInput, Failure
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.model.job import Job
from prefect_horovod.remote import upload as uploading
from prefect_horovod.remote import upload_listing
from prefect_horovod.remote.pool import ConnectionPool, raise_for

RECORD = ".prefect-horovod-upload"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != RECORD]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


async def send(code, workdir, names=("localhost",), ssh=None, **settings):
    async with ConnectionPool(ssh or SSHSettings()) as pool:
        connections = raise_for(await pool.connect([Host(name=name) for name in names]))
        job = Job(["true"], upload=str(code), workdir=str(workdir), **settings)
        return await uploading.upload(list(connections.values()), job)


def saving_in(folder):
    return Checkpoints(folder=str(folder), pattern="model-{step}.pt", also=["{step}.{rank}.opt"], resume=[])


@pytest.fixture
def code(tmp_path):
    fill(tmp_path / "code", {"train.py": "one", "lib/net.py": "net"})
    return tmp_path / "code"


@pytest.fixture
def work(tmp_path):
    return tmp_path / "new" / "work"


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(3, shared=True)


async def test_files_arrive_as_they_are(code, work):
    odd_names = {"a b/$(x) 'é'\n.txt": "odd", os.fsdecode(b"latin\xe9"): "bytes", "n" * 255: "long"}
    large = {"large": random.Random(0).randbytes(2**21 + 5), "even": bytes(2**20), "empty": ""}
    fill(code, odd_names | large | {f"many/{n}": str(n) for n in range(300)} | {"run.sh": "", "key": ""})
    (code / "run.sh").chmod(0o755)
    (code / "key").chmod(0o600)
    (code / "data").symlink_to("/no/such/data")
    os.mkfifo(code / "pipe")

    await send(code, work)

    assert contents(work) == contents(code)
    assert os.readlink(work / "data") == "/no/such/data"
    assert os.access(work / "run.sh", os.X_OK)
    assert (work / "key").stat().st_mode & 0o777 == 0o600
    assert await send(code, work) == {"localhost": 0}


async def test_only_what_changed_is_sent_and_nothing_is_deleted(code, work):
    fill(code, {"old.py": "old", "run.sh": ""})
    await send(code, work)
    fill(work, {"output.log": "kept"})
    untouched = (work / "lib/net.py").stat().st_ino
    before = (code / "train.py").stat()
    fill(code, {"train.py": "two"})
    os.utime(code / "train.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    (code / "old.py").unlink()
    (code / "run.sh").chmod(0o755)

    assert await send(code, work) == {"localhost": 2}

    assert contents(work) == contents(code) | {"old.py": b"old", "output.log": b"kept"}
    assert os.access(work / "run.sh", os.X_OK)
    assert (work / "lib/net.py").stat().st_ino == untouched


@pytest.mark.parametrize("uploaded_before", [False, True])
async def test_a_checkpoint_that_the_job_does_not_declare_is_not_overwritten(code, work, uploaded_before):
    fill(code, {"out/last.pt": "step 1"})
    if uploaded_before:
        await send(code, work)
    fill(work, {"out/last.pt": "step 9000"})
    fill(code, {"train.py": "two"})
    before = contents(work)

    with pytest.raises(Failure, match=r"would overwrite what no upload wrote: 'out/last\.pt'") as raised:
        await send(code, work)

    assert raised.value.cause.hosts == ["localhost"]
    assert contents(work) == before


@pytest.mark.parametrize("in_the_way", ["train.py/inside", "lib"])
async def test_a_folder_is_not_replaced_by_a_file_nor_a_file_by_a_folder(code, work, in_the_way):
    fill(work, {in_the_way: "theirs"})
    with pytest.raises(Failure, match="would overwrite"):
        await send(code, work)
    assert contents(work) == {in_the_way: b"theirs"}


async def test_a_copy_that_is_already_the_same_can_be_updated_later(code, work):
    fill(work, contents(code))
    assert await send(code, work) == {"localhost": 0}
    fill(code, {"train.py": "two"})
    await send(code, work)
    assert contents(work) == contents(code)


@pytest.mark.parametrize("folder", ["ckpt", "./ckpt/", "{work}/ckpt", "{link}"])
async def test_nothing_goes_into_the_checkpoint_folder(code, work, tmp_path, folder):
    fill(code, {"ckpt/model-1.pt": "laptop", "ckpt/model-2.pt": "laptop", "ckpt/latest": "2", "ckpt.py": ""})
    fill(work, {"ckpt/model-1.pt": "cluster"})
    (tmp_path / "link").symlink_to(work / "ckpt")

    await send(code, work, checkpoints=saving_in(folder.format(work=work, link=tmp_path / "link")))

    assert contents(work / "ckpt") == {"model-1.pt": b"cluster"}
    assert (work / "ckpt.py").exists()


async def test_a_link_does_not_take_the_place_of_the_checkpoint_folder(code, work):
    (code / "out").symlink_to("/home/me/out")
    await send(code, work, checkpoints=saving_in("out/ckpt"))
    assert not os.path.lexists(work / "out")


@pytest.mark.parametrize("absolute", [False, True])
async def test_checkpoints_beside_the_code_are_known_by_name(code, work, absolute):
    wanted = contents(code)
    fill(code, {"model-1.pt": "laptop", "1.0.opt": "laptop"})
    await send(code, work, checkpoints=saving_in(work if absolute else "."))
    assert contents(work) == wanted


async def test_what_git_ignores_stays_behind_unless_there_is_a_prefectignore(code, work, tmp_path):
    never = {".git/HEAD": "", "lib/__pycache__/net.pyc": "", "env/pyvenv.cfg": "", "env/bin/python": ""}
    rules = {".gitignore": "\ufeff*.bin\r\ndata/\r\n", "lib/.gitignore": "!vocab.bin"}
    fill(code, never | rules | {"big.bin": "", "data/x": "", "lib/vocab.bin": ""})
    always = {"train.py", "lib/net.py", "lib/vocab.bin", *rules}

    await send(code, work)
    assert set(contents(work)) == always

    fill(code, {".prefectignore": "data\n".encode("utf-16")})
    await send(code, tmp_path / "other")
    assert set(contents(tmp_path / "other")) == always | {"big.bin", ".prefectignore"}


async def test_a_folder_is_not_uploaded_to_itself(code):
    assert await send(code, code) == {"localhost": 0}
    assert not (code / RECORD).exists()


async def test_bad_folders_are_refused(code, work, tmp_path):
    (tmp_path / "empty").mkdir()
    with (code / "corpus").open("wb") as sparse:
        sparse.truncate(upload_listing.MAX_BYTES + 1)
    for folder, message in [
        (tmp_path / "missing", "No such file"),
        (code / "train.py", "Not a directory"),
        (tmp_path / "empty", "has no files"),
        (code, "passes the limit of 100,000 files or 4 GiB at 'corpus'"),
    ]:
        with pytest.raises(BadInput, match=message):
            await send(folder, work)
    assert not work.exists()


async def test_a_file_that_changes_on_the_way_is_not_installed(code, work, monkeypatch):
    def list_then_edit(*arguments):
        listed = upload_listing.list_files(*arguments)
        fill(code, {"train.py": "two"})
        return listed

    monkeypatch.setattr(uploading, "list_files", list_then_edit)
    with pytest.raises(BadInput, match=r"'train\.py' changed during the upload"):
        await send(code, work)
    assert contents(work) == {"lib/net.py": b"net"}


async def test_each_host_gets_its_own_copy(code, box):
    assert await send(code, "~/job", box.names, box.ssh) == {"n1": 2, "n2": 2, "n3": 2}
    box["n2"].run("rm job/train.py")
    assert await send(code, "~/job", box.names, box.ssh) == {"n1": 0, "n2": 1, "n3": 0}
    assert [host.run("cat job/train.py job/lib/net.py").stdout for host in box.hosts] == ["onenet"] * 3


async def test_a_shared_folder_is_written_once(code, box):
    work = box.shared / "job"
    for version, changed in [("one", 2), ("two", 1)]:
        fill(code, {"train.py": version})
        assert sorted((await send(code, work, box.names, box.ssh)).values()) == [0, 0, changed]
        assert contents(work) == contents(code)
    assert sorted(os.listdir(work / RECORD)) == [".gitignore", "written.json"]


async def test_a_full_disk_names_the_host_and_keeps_the_old_file(code, box):
    box["n2"].limit_folder("/small", "1m")
    await send(code, "/small", box.names, box.ssh)
    fill(code, {"train.py": bytes(2**21)})

    with pytest.raises(Failure, match="No space left") as raised:
        await send(code, "/small", box.names, box.ssh)

    assert (raised.value.cause.category, raised.value.cause.hosts) == ("disk", ["n2"])
    assert box["n2"].read("/small/train.py") == "one"
    assert box["n2"].run("ls -A /small").stdout.split() == [RECORD, "lib", "train.py"]
