"""GPUs: their hardware, driver and memory."""

import re

from prefect_horovod.diagnose.signs.signature import Signature, Weight

XID = re.compile(r"Xid(?: \([^)]*\))?:? (\d+)")
CONDEMNING_XIDS = (48, 64, 74, 79, 95, 119, 120, 140)
_CONDEMNING = "|".join(map(str, CONDEMNING_XIDS))

BROKEN_GPU = Signature(
    "gpu",
    "a GPU has a hardware fault",
    "Take the host out of use. Reset the GPU or reboot, and have it replaced if the fault comes back.",
    f"""
    Xid{{ (*):|:|}} {{{_CONDEMNING}}}{{,|:| (|$}}
    uncorrectable {{ECC|NVLink}} error
    {{double bit|double-bit|uncorrected|uncontained}} ECC error
    ECC {{uncorrectable|double bit}} error
    {{row remapping|row remap|page retirement}} {{failure|failed}}
    NVML_ERROR_{{GPU_IS_LOST|RESET_REQUIRED}}
    NVMLError_GpuIsLost
    GSP {{RPC timeout|timeout}}
    timeout waiting for RPC from GSP
    RmInitAdapter failed
    {{NVLink|NVSwitch}}*fatal error
    SXid (*): {{n}}, fatal
    CUDA_ERROR_{{ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE}}
    {{cudaErrorECCUncorrectable|cudaErrorNvlinkUncorrectable}}
    GPU is lost
    fallen off the bus
    GPU requires reset
    unable to determine the device handle for {{GPU|gpu}}
    HW Exception by GPU node
    """,
    Weight.ROOT,
)

GPU_MEMORY = Signature(
    "gpu_memory",
    "a GPU ran out of memory",
    "Lower the batch size or the sequence length, or accumulate gradients. Check with `nvidia-smi` "
    "that nothing else holds the GPU, and that each rank picks its own.",
    """
    {CUDA|HIP|GPU} out of memory
    CUDA_ERROR_OUT_OF_MEMORY
    {CUDA|HIP}{| error| failure| runtime error}*out of memory
    {cudaMalloc|cudaMalloc retry} failed
    {cudaErrorMemoryAllocation|hipErrorOutOfMemory}
    out of memory on device
    MXNetError*{cuda|gpu}*out of memory
    memory allocation failed out of memory
    OutOfMemoryError: {out of memory allocating|caught OutOfMemoryError}
    out of memory while trying to allocate
    allocator (GPU_*) ran out of memory
    cuda runtime error (2)
    {torch|cuda|cuda.memory}.OutOfMemoryError
    OOM when allocating
    ResourceExhaustedError*failed to allocate memory
    RESOURCE_EXHAUSTED: out of memory
    {CUBLAS|CUDNN|CUSPARSE|CUSOLVER}_STATUS_ALLOC_FAILED
    CUFFT_ALLOC_FAILED
    failed to CUDA {calloc|malloc}
    dst tensor is not initialized
    """,
)

SIGNS = (
    BROKEN_GPU,
    Signature(
        "toolchain",
        "the framework was built for a newer CUDA than the driver supports",
        "Install a build of the framework for the CUDA version in `nvidia-smi`, or update the driver.",
        """
        CUDA_ERROR_{INSUFFICIENT_DRIVER|COMPAT_NOT_SUPPORTED_ON_DEVICE|SYSTEM_DRIVER_MISMATCH}
        cudaErrorInsufficientDriver
        CUDA driver version is insufficient
        NVIDIA driver on your system is too old
        unsupported display driver / cuda driver combination
        forward compatibility was attempted on non supported HW
        """,
    ),
    Signature(
        "gpu",
        "the ranks found no GPU that they can use",
        "Check CUDA_VISIBLE_DEVICES, and that each rank picks its GPU by its local rank. If those are right, "
        "run `nvidia-smi` on the host.",
        """
        CUDA_ERROR_DEVICE_UNAVAILABLE
        {cudaErrorNoDevice|cudaErrorDevicesUnavailable}
        no GPUs found!
        no CUDA-capable device is detected
        no CUDA GPUs are available
        CUDA-capable {devices are|device(s) is/are} busy or unavailable
        """,
    ),
    Signature(
        "gpu",
        "the GPU driver isn't working",
        "Run `nvidia-smi` on the host. Reboot after a driver update, and start the fabric manager on "
        "hosts with NVSwitch.",
        """
        driver/library version mismatch
        couldn't communicate with the NVIDIA driver
        failed to initialize NVML
        cudaErrorSystemNotReady
        unexpected error from cudaGetDeviceCount
        fabric manager * {not running|not started|failed}
        failed to bind NVLink SHARP
        cuda failure * 'initialization error'
        found no NVIDIA driver
        system not yet initialized
        CUDA_ERROR_SYSTEM_NOT_READY
        CUDA {driver initialization failed|unknown error}
        {nvmlInit|nvmlInit_v2}*failed
        """,
    ),
    GPU_MEMORY,
    Signature(
        "gpu_memory",
        "TensorFlow ran out of memory, most often a GPU's",
        "Lower the batch size, and check that each rank picks its own GPU.",
        "ResourceExhaustedError:",
        Weight.OWN,
    ),
    Signature(
        "gpu_memory",
        "cuDNN or cuBLAS couldn't start, most often for lack of GPU memory",
        "Lower the batch size, and check that each rank picks its own GPU. If memory is free, check that "
        "the cuDNN version fits the framework.",
        """
        could not create cudnn handle
        failed to create cublas handle
        Blas {GEMM|SGEMM|xGEMM|xGEMMBatched|GEMV} launch failed
        attempting to perform BLAS operation using StreamExecutor without BLAS support
        {CUBLAS|CUDNN}_STATUS_NOT_INITIALIZED
        failed to get convolution algorithm
        failed to find any {forward|backward|backward data|backward filter} convolution algorithm
        unable to find a valid cuDNN algorithm
        """,
        Weight.OWN,
    ),
    Signature(
        "user_code",
        "a GPU kernel of the program failed",
        "Rerun with CUDA_LAUNCH_BLOCKING=1 (MXNET_ENGINE_TYPE=NaiveEngine for MXNet) to find the line. "
        "Look for an index or a label that is out of range.",
        """
        device-side assert triggered
        an illegal {memory access|instruction} was encountered
        CUDA_ERROR_{ILLEGAL_ADDRESS|MISALIGNED_ADDRESS|ASSERT}
        CUDA error: misaligned address
        """,
        Weight.OWN,
    ),
    Signature(
        "gpu",
        "a GPU stopped in the middle of its work",
        "Look for Xid lines in the host's kernel log. If it recurs on one GPU, take that host out of use; "
        "if it moves about, suspect the program.",
        """
        unspecified launch failure
        CUDA_ERROR_{LAUNCH_FAILED|LAUNCH_TIMEOUT|HARDWARE_STACK_ERROR}
        invalid access of peer GPU memory over nvlink
        the launch timed out and was terminated
        CUDA error: unknown error
        {cuda failure|cuda runtime error|CUDA:} * unknown error
        """,
        Weight.OWN,
    ),
    Signature(
        "gpu",
        "CUDA couldn't start",
        "Run `nvidia-smi` on the host, and check CUDA_VISIBLE_DEVICES.",
        """
        failed call to cuInit: CUDA_ERROR_UNKNOWN
        kernel version * does not match DSO version
        """,
        Weight.HINT,
    ),
)
