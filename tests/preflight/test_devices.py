"""GPUs and EFA, against stand-ins: a script for nvidia-smi, and made-up files in /sys."""

from pathlib import Path

import pytest
from preflight.helpers import PYTHON, allocation, found, only, preflight

from prefect_horovod.agent.protocol import Fabric, GpuFacts, GpuQuery, Port
from prefect_horovod.model.job import Job
from prefect_horovod.preflight import Checks, gpus, recheck
from prefect_horovod.preflight.fabric import fabric_findings, fallback_findings
from prefect_horovod.preflight.facts import Facts
from prefect_horovod.preflight.placement import slot_findings
from prefect_horovod.preflight.runner import Target
from prefect_horovod.remote.pool import ConnectionPool

QUICK = ["collective", "toolchain", "mca"]
HEALTHY = dict.fromkeys(gpus.FIELDS, "Not Active") | {
    "uuid": "GPU-1234",
    "name": "NVIDIA A100",
    "driver_version": "535.1",
    "memory.total": "40960",
    "memory.used": "4",
    "ecc.errors.uncorrected.volatile.total": "0",
    "retired_pages.pending": "[N/A]",
    "remapped_rows.pending": "No",
    "remapped_rows.failure": "No",
    "mig.mode.current": "Disabled",
    "fabric.state": "N/A",
    "fabric.status": "",
    "gpu_recovery_action": "None",
}


def host(*changes, status=0, xids=(), hardware=0, **facts):
    rows = [HEALTHY | {"index": str(index)} | change for index, change in enumerate(changes)]
    text = "".join(", ".join(row[field] for field in gpus.FIELDS) + "\n" for row in rows)
    query = GpuQuery(status=status, fields=gpus.FIELDS, text=text)
    made = Facts(gpu=GpuFacts(query=query, xids=xids, hardware=hardware), **facts)
    made.gpus = gpus.count(made)
    return made


def judged(*hosts, must_be_free=True):
    named = {f"n{number}": facts for number, facts in enumerate(hosts, 1)}
    return found(
        gpus.gpu_findings(named, must_be_free=must_be_free, may_blame_silence=True) + slot_findings(named)
    )


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (host({}), None),
        (host({"ecc.errors.uncorrected.volatile.total": "[N/A]", "memory.used": "[Not Supported]"}), None),
        (host({"ecc.errors.uncorrected.volatile.total": "2"}), ("error", "gpu")),
        (host({"remapped_rows.failure": "Yes"}), ("error", "gpu")),
        (host({"remapped_rows.pending": "Yes"}), ("error", "gpu")),
        (host({"memory.used": "[GPU requires reset]"}), ("error", "gpu")),
        (host({"gpu_recovery_action": "Reboot"}), ("error", "gpu")),
        (host({"fabric.state": "In Progress"}), ("error", "gpu")),
        (host({"clocks_event_reasons.hw_thermal_slowdown": "Active"}), ("warning", "gpu")),
        (host({"driver_version": "550.2"}), ("warning", "gpu")),
        (host({"memory.used": "30000"}), ("error", "placement")),
        (host({"memory.used": "900"}), ("warning", "placement")),
        (host({}, ranks=2), ("error", "placement")),
        (host({"mig.mode.current": "Enabled"}, ranks=3), None),
        (host({}, {"remapped_rows.failure": "Yes"}, variables={"CUDA_VISIBLE_DEVICES": "0"}), None),
        (host({"memory.used": "30000"}, {}, granted_gpus=[1]), None),
        (host({}, xids=["NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus"]), ("error", "gpu")),
        (host({}, xids=[f"NVRM: Xid (PCI:0000:3b:00): {code}, x" for code in (13, 31, 45, 63, 94)]), None),
        (host({}, xids=None), ("unchecked", "gpu")),
        *((host(status=status), ("error", "gpu")) for status in (9, 15, 18, 255, None)),
        (Facts(gpu=GpuFacts()), ("error", "placement")),
    ],
)
def test_one_host_s_gpu(second, expected):
    assert judged(host({}), second, host({})) == ([(*expected, ["n2"])] if expected else [])


def test_what_all_hosts_share_is_not_taken_for_a_broken_one():
    assert judged(host(status=9), host(status=9)) == [("warning", "gpu", ["n1", "n2"])]
    assert judged(host(status=None), host(status=None)) == [("unchecked", "gpu", ["n1", "n2"])]
    assert judged(host({"memory.used": "30000"}), must_be_free=False) == [("warning", "placement", ["n1"])]
    assert judged(Facts(gpu=GpuFacts(), ranks=4)) == []


async def test_gpus_are_read_from_old_and_new_drivers_and_a_hung_one_holds_nothing_up(sandbox):
    box = sandbox(3)
    box.copy(Path(__file__).with_name("nvidia_smi.sh"), "/usr/local/bin/nvidia-smi")
    box.write("/usr/local/bin/dmesg", "#!/bin/sh\ncat /etc/gpus/log 2>/dev/null; true\n")
    old = {k.replace("_event_", "_throttle_"): v for k, v in HEALTHY.items() if "fabric" not in k}
    old["clocks_throttle_reasons.hw_slowdown"] = "Active"
    for name, fields in {"n1": HEALTHY, "n2": old, "n3": HEALTHY}.items():
        box[name].write("/etc/gpus/0", "".join(f"{k}={v}\n" for k, v in (fields | {"index": 0}).items()))
    box["n3"].write("/etc/gpus/log", "NVRM: Xid (PCI:0000:3b:00): 48, a double-bit error\n")
    report = await preflight(box, skip=QUICK)
    assert found(report) == [("error", "gpu", ["n3"]), ("warning", "gpu", ["n2"])]
    assert report.versions["gpu"] == {"1 x NVIDIA A100": ["n1", "n2", "n3"]}
    assert found(await preflight(box, slots=2, skip=[*QUICK, "gpu"])) == [("error", "placement", box.names)]

    box["n1"].write("/etc/gpus/hang", "")
    async with ConnectionPool(box.ssh) as pool:
        report = await recheck(Target(pool, allocation(box, ["n1"]), Job([PYTHON]), Checks()))
    assert found(report) == [("unchecked", "gpu", ["n1"])]
    assert "didn't answer" in only(report, "gpu").summary


async def test_efa_that_libfabric_cannot_find_is_a_finding(sandbox):
    box = sandbox(2)
    for each in box.hosts:
        each.limit_folder("/sys/class", "1m")
    box.write("/sys/class/infiniband/rdmap0s6/device/uevent", "DRIVER=efa\n")
    box.write("/sys/class/infiniband/rdmap0s6/ports/1/state", "4: ACTIVE\n")
    box.write("/dev/infiniband/uverbs0", "")
    box.write("/usr/local/bin/fi_info", '#!/bin/sh\n[ "$(hostname)" = n1 ]\n')
    report = await preflight(box, skip=[*QUICK, "limits"])
    assert found(report) == [("warning", "network", ["n2"])]
    assert "fall back to TCP: libfabric doesn't find it" in report.findings[0].summary


def efa(variables=None, nccl_plugin=True):
    fabric = Fabric(ports=[Port(device="efa0", efa=True)], nccl_plugin=nccl_plugin)
    return Facts(fabric=fabric, gpus=8, variables=variables or {})


@pytest.mark.parametrize(
    "second",
    [
        efa(nccl_plugin=False),
        efa({"FI_PROVIDER": "tcp"}),
        efa({"NCCL_NET": "Socket"}),
        Facts(fabric=Fabric(ports=[])),
    ],
)
def test_whatever_would_leave_efa_unused_is_a_finding(second):
    hosts = {"n1": efa({"FI_PROVIDER": "efa"}), "n2": second, "n3": efa({"FI_PROVIDER": "^tcp"})}
    assert found(fabric_findings(hosts)) == [("warning", "network", ["n2"])]


def test_nccl_s_own_word_that_it_fell_back_is_a_finding_only_where_there_is_a_fabric():
    over_tcp = "n:1:2 [0] NCCL INFO Using network Socket\n"
    logs = {"n1": "n:1:2 [0] NCCL INFO NET/OFI Selected Provider is efa\n", "n2": over_tcp, "n3": over_tcp}
    hosts = {"n1": efa(), "n2": efa(), "n3": Facts(fabric=Fabric(ports=[]))}
    assert found(fallback_findings(hosts, logs)) == [("warning", "network", ["n2"])]
