"""Hosts that can't talk, and hosts that are gone. Whoever reports these is seldom the one at fault."""

from dataclasses import replace

from prefect_horovod.diagnose.signs.signature import Signature, Weight

LOST_HOST = Signature(
    "host_lost",
    "a host stopped answering",
    "Check whether the host crashed, rebooted or was reclaimed, and resume on a spare.",
    """
    {ORTE|PRTE|PRRTE} has lost communication with a remote daemon
    lost communication with its daemon located on node: hostname: {host}
    lost communication with its daemon
    remote daemon: * on node {host}
    node failure on {host}
    {n} workers are evicted
    a critical communication path was lost
    failed to receive scheduled heartbeat
    read from remote host {host}: connection
    {spot instance|instance} {was |is being |}{interrupted|reclaimed|preempted}
    cancelled at * due to node failure
    connection to {host} closed by remote host
    timeout, server {host} not responding
    {client_loop: send disconnect|packet_write_wait}*broken pipe
    """,
    Weight.LIKELY,
    local=False,
    final=True,
)

NO_CONNECTION = Signature(
    "network",
    "the hosts can't connect to each other",
    "Allow all TCP ports between the hosts, both ways (on AWS, a security group that admits itself), and "
    "check that their names resolve to addresses on the network that joins them.",
    """
    cannot connect to host {host}
    NoValidConnectionsError
    unable to connect to port {n} on
    unable to complete a TCP connection
    failed to TCP connect to a peer
    connect() to * failed
    does not know how to route a message * target node: {host}
    {ORTE|PRTE} does not know how to route a message
    {ORTE|PRTE} is unable to establish a communication connection
    NCCL WARN*{connection timed out|no route to host|network is unreachable|connection refused}
    NCCL WARN*connect to * failed
    call to connect failed : connection refused
    socket.h:{n} WARN*{connection timed out|no route to host|network is unreachable|connection refused}
    connect to *<{n}> failed
    call to {recv|send|connect}*failed : {connection timed out|no route to host|network is unreachable}
    failed to handshake with a connecting peer
    {readv|writev} {failed|error}*{connection timed out|no route to host}
    NCCL WARN*{software caused connection abort|error encountered when getting address info}
    call to connect returned connection {refused|timed out}
    tcp_peer_{complete_connect|send_blocking}*{failed|connection}
    {MPID|MPIDI|MPIR}*{connection refused|no route to host|connection timed out}
    communication error with rank {n}: connection {refused|timed out}
    failed to connect to all addresses
    HTTP * request failed*{connect|resolve}
    rendezvous*{failed to connect|unable to connect}
    connection to the C10d store has failed
    {socketStartConnect|socketPollConnect}*{failed|returned|exceeded}
    {btl_tcp|btl:tcp|oob_tcp|oob:tcp}*{connection timed out|no route to host}
    gloo*{connect|connection}*{refused|timed out|timeout|no route to host|unreachable}
    connectFullMesh failed
    client socket has {timed out|failed to connect to any}
    {DistNetworkError|RendezvousConnectionError}*{connect|connection}*{timed out|failed|refused}
    connect() timed out
    {HYDU_sock_connect|HYDU_sock_is_local}*unable to
    unable to connect {from|to server} * {to|at port}
    {gethostbyname|getaddrinfo} failed
    check for firewalls
    timed out waiting for {all hosts|tasks|services} to
    timed out waiting for * Please check connectivity between servers
    {RuntimeError|OSError}: {[Errno *] |}{no route to host|network is unreachable}
    gaierror: {[Errno -2]|[Errno -3]} {name or service not known|temporary failure in name resolution}
    """,
    Weight.LIKELY,
    local=False,
)

SIGNS = (
    LOST_HOST,
    Signature(
        "network",
        "the hosts have no usable network interface in common",
        "Name the interface that joins the hosts, for MPI (btl_tcp_if_include and oob_tcp_if_include), "
        "NCCL (NCCL_SOCKET_IFNAME) and Gloo (GLOO_SOCKET_IFNAME), so that none picks docker0 or lo.",
        """
        connect() to 172.17.0.1{|:*} failed
        received unexpected process identifier
        accepted a TCP connection from what appears to be
        inbound connection has been dropped
        no socket interface found
        no usable listening interface found
        NCCL WARN*no {interface|usable interface} found
        unable to find a set of common task-to-task communication interfaces
        horovod{|run} was unable to connect to
        unable to find address for
        ss1.ss_family == ss2.ss_family
        the specified network is not parseable
        no network interfaces were found for out-of-band
        none of the TCP networks specified to be included
        list of networks to be excluded for TCP out-of-band
        both TCP interface include and exclude lists were specified
        no sockets were able to be opened on the available protocols
        MPI processes are unable to reach each other
        at least one MPI process is unreachable
        Open MPI detected an inbound MPI TCP connection request from a peer
        NCCL WARN*{network|net} * not found
        NCCL WARN*could not find NET with id
        unable to find interface for
        no such network interface
        cannot find a common network interface
        unable to find reachable pairing between local and remote interfaces
        """,
        local=False,
    ),
    Signature(
        "network",
        "the InfiniBand, RoCE or EFA fabric failed",
        "Check the links (`ibstat`, `fi_info -p efa`), NCCL_IB_HCA and NCCL_IB_GID_INDEX. EFA needs a "
        "security group that allows all traffic to and from itself.",
        """
        NET/IB*got {completion|CQE with error}
        got completion from peer *vendor err
        NET/OFI {request*completed with error|unexpected}
        NET/IB*got async {event|error}*{port error|fatal|catastrophic}
        {ibv_modify_qp|ibv_open_device|ibv_query_port}*failed
        WARN NET/OFI*{completed with error|unable to|couldn't open|failed}
        WARN: *NET/OFI {couldn't|unable to|failed}
        efa_rdm_{txe|rxe}_handle_error
        unable to write to EQ
        UCX ERROR*{mlx5|mlx5dv|rdma_cm|ibv}*failed
        ucx {send|recv} failed
        {IBV_WC_REM_ACCESS_ERR|IBV_WC_RNR_RETRY_EXC_ERR}
        {transport retry count|transport retry counter|retry} exceeded {error|on}
        IBV_WC_RETRY_EXC_ERR
        InfiniBand retry count between two MPI processes
        {unresponsive receiver|unreachable remote}
        OFI {addrinfo|EP enable|endpoint open|poll|get address vector map}*failed
        UCX ERROR*{unreachable|no active messages transport|endpoint timeout|no route to host|timed out}
        ucp_ep_create*failed
        NET/IB*{async fatal event|fatal error|incompatible}
        {ibv_reg_mr|ibv_create_cq|ibv_create_qp|ibv_alloc_pd}*failed
        {mlx5|mlx4}*got completion with error
        error polling {LP|HP} CQ with status
        failed to receive UCX worker address
        UCX ERROR*{network device|ibv_create_ah}*{not available|failed}
        EFA*{internal error|local QP operation error|remote abort}
        libfabric*{unresponsive|unreachable|destination resource not ready}
        fi_{cq_read|cq_readerr|av_insert|enable|endpoint}*{failed|error}
        PSM2*{can't open|no active|unreachable}
        Open MPI failed an OFI Libfabric library call
        OFI MTL was not able to find endpoint information
        """,
        Weight.LIKELY,
        local=False,
    ),
    NO_CONNECTION,
    # A proxy that says this has logged in, so SSH's complaints after it are not the cause.
    replace(NO_CONNECTION, phrases="HYDU_sock_connect*unable to get host address", weight=Weight.CAUSE),
    Signature(
        "network",
        "a connection couldn't be made",
        "Check that the other end is up, that its name resolves, and that no firewall is in the way.",
        """
        {no route to host|network is unreachable|connection timed out}
        client socket has failed to connect
        WARN NET/{OFI|IB|Socket}
        an invalid value was given for {btl|oob}_tcp_if_{include|exclude}
        """,
        Weight.HINT,
        local=False,
    ),
)
