import pytest
from preflight.helpers import PYTHON, found, only, preflight, statuses

from prefect_horovod.model.job import Job

QUICK = ["collective", "toolchain", "mca"]


@pytest.fixture(scope="module")
def cluster(module_sandbox):
    box = module_sandbox(3, interfaces={"n2": "ens5"})
    for host in box.hosts:
        host.add_docker_bridge()
    return box


@pytest.fixture
def box(cluster):
    yield cluster
    for host in cluster.hosts:
        host.open_firewall()


async def test_it_picks_the_network_that_connects_everyone_despite_docker_and_differing_names(box):
    report = await preflight(box, skip=QUICK)
    assert found(report) == []
    assert {name: (i.name, i.address) for name, i in report.network.items()} == {
        host.name: (host.interface, host.address) for host in box.hosts
    }


async def test_a_security_group_that_lets_only_ssh_in_is_named_with_the_rule_to_add(sandbox):
    """A SageMaker job printed "Cannot connect to host algo-1" for hours."""
    box = sandbox(["algo-1", "algo-2"])
    for host in box.hosts:
        host.firewall(allow=22, against="peers")
    report = await preflight(box, skip=[])
    assert found(report, "network") == [("error", "network", ["algo-1", "algo-2"])]
    subnet = box["algo-1"].address.rpartition(".")[0] + ".0/24"
    assert f"allow inbound TCP ports 1024-65535 from algo-[1-2] ({subnet})" in report.cause.fix
    assert "authorize-security-group-ingress" in report.cause.fix
    assert statuses(report)["collective"] == "unchecked"
    assert report.network is None


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({}, "allow inbound"),
        ({"outbound": True}, "allow outbound"),
        ({"allow": range(32768, 65536)}, "ports 1024-65535"),
    ],
    ids=["inbound", "outbound", "only high ports open"],
)
async def test_one_host_s_firewall_is_blamed_on_that_host(box, rule, words):
    box["n2"].firewall(against="peers", reject=True, **rule)
    report = await preflight(box, skip=QUICK)
    assert found(report) == [("error", "network", ["n2"])]
    assert words in report.cause.fix


async def test_a_closed_ssh_port_between_hosts_and_a_confined_mpi_are_no_fault(box):
    for host in box.hosts:
        host.firewall(allow=range(7000, 7200), against="peers", reject=True)
    ports = {"oob_tcp_dynamic_ipv4_ports": "7000-7099", "btl_tcp_port_min_v4": "7100"}
    job = Job([PYTHON], env={f"OMPI_MCA_{name}": value for name, value in ports.items()})
    assert found(await preflight(box, job, skip=QUICK)) == []


async def test_a_second_network_is_taken_when_the_first_is_closed(sandbox):
    box = sandbox(2)
    for number, host in enumerate(box.hosts, 1):
        host.run(f"ip address add 198.18.7.{number}/24 dev eth0", root=True)
        host.firewall(against="peers", reject=True)
    report = await preflight(box, skip=QUICK)
    assert found(report) == []
    assert [interface.address for interface in report.network.values()] == ["198.18.7.1", "198.18.7.2"]


async def test_interfaces_that_the_user_chose_are_compared_with_the_network(box):
    options = ["--mca", "btl_tcp_if_include", "eth0"]
    job = Job([PYTHON], env={"NCCL_SOCKET_IFNAME": "^docker0"}, mpirun_options=options)
    report = await preflight(box, job, skip=QUICK)
    assert found(report) == [("error", "network", ["n2"]), ("warning", "network", ["n1", "n2", "n3"])]
    assert "btl_tcp_if_include=eth0 matches no interface" in report.findings[0].summary
    assert "picks lo" in report.findings[1].summary
    missing = await preflight(box, Job([PYTHON], interface="eth0"), skip=QUICK)
    assert found(missing) == [("error", "network", ["n2"])]


async def test_names_and_mtus(sandbox):
    box = sandbox(4)
    box["n2"].set_hostname("n1")
    box["n3"].write("/etc/hosts", "127.0.1.1 n3\n", 0o644)
    box["n3"].run("ip link set eth0 mtu 1400", root=True)
    again = box["n4"].address
    report = await preflight(box, names=[*box.names, again], skip=QUICK)
    assert found(report, "names") == [
        ("error", "placement", ["n4", again]),
        ("error", "placement", ["n1", "n2"]),
        ("warning", "network", ["n3"]),
    ]
    assert only(report, "interfaces").hosts == ["n3"]
    assert "n3: 1400" in only(report, "interfaces").summary
