//! Tables of the functions that we call in libraries that are loaded at run time, and those of NVIDIA's first three.
//!
//! The types are cudarc's, and the compiler checks each signature against cudarc's binding for CUDA 12.0, so that no
//! newer symbol slips in. The calls go through tables of our own because cudarc's panic on a missing symbol, cannot be
//! pointed at a file, and return closed enums, which a newer library's status would make undefined.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

use cudarc::cublas::sys::{self as blas, cublasHandle_t, cublasOperation_t, cudaDataType};
use cudarc::driver::sys::{self as cu, CUcontext, CUdevice, CUevent, CUfunction, CUgraph, CUgraphExec, CUgraphNode};
use cudarc::driver::sys::{CUmodule, CUstream};
use cudarc::nvrtc::sys::{self as rtc, nvrtcProgram};

use super::{DRIVER_REMEDY, find};
use crate::{Error, ErrorKind, Result, error};

/// A call that did not return success.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub call: &'static str,
    pub status: c_int,
}

impl Failure {
    fn is_blas(self) -> bool {
        self.call.starts_with("cublas")
    }

    fn is_driver(self) -> bool {
        self.call.starts_with("cu") && !self.is_blas()
    }

    pub fn is_out_of_memory(self) -> bool {
        if self.is_blas() { self.status == 3 } else { self.is_driver() && self.status == 2 }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        type Describe = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
        write!(f, "{} failed with status {}", self.call, self.status)?;
        let Some(Ok(driver)) = DRIVER.get().filter(|_| self.is_driver()) else { return Ok(()) };
        let mut text = std::ptr::null();
        // SAFETY: the driver takes any status, and gives null or a string that lives for ever. The function is not in
        // the table, because it must take a status that cudarc's enum lacks.
        unsafe {
            let describe = driver.library.get::<Describe>("cuGetErrorString");
            if describe.is_ok_and(|describe| describe(self.status, &mut text) == 0) && !text.is_null() {
                write!(f, ", {}", CStr::from_ptr(text).to_string_lossy())?;
            }
        }
        Ok(())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = if failure.is_out_of_memory() { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Self::new(kind, failure.to_string())
    }
}

/// The value that a call writes through a pointer.
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> Result<(), Failure>) -> Result<T, Failure> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Declares a library's table, with a method for each function, all of which return a status. After `in` comes the
/// binding to check the signatures against, if there is one.
macro_rules! table {
    ($table:ident in $sys:ident; $($name:ident($($argument:ident: $type:ty),*);)*) => {
        const _: () = { $(let _: unsafe fn($($type),*) -> _ = $sys::$name;)* };
        table! { $table; $($name($($argument: $type),*);)* }
    };
    ($table:ident$(<$handle:ident>)?; $($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct $table$(<$handle>)? {
            #[allow(dead_code, reason = "only some libraries have optional functions")]
            library: &'static libloading::Library,
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl$(<$handle>)? $table$(<$handle>)? {
            fn resolve(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are the library's, which is never closed.
                unsafe { Ok(Self { library, $($name: *library.get(stringify!($name))?,)* }) }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Failure> {
                // SAFETY: the caller keeps the function's contract.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    status => Err(Failure { call: stringify!($name), status }),
                }
            })*
        }
    };
}
pub(in crate::device) use table;

table! { Driver in cu;
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: cu::CUdevice_attribute, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(memory: *mut c_void);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncSetAttribute(function: CUfunction, attribute: cu::CUfunction_attribute, value: c_int);
    cuLaunchKernelEx(config: *const cu::CUlaunchConfig, f: CUfunction, args: *mut *mut c_void, extra: *mut *mut c_void);
    cuStreamBeginCapture_v2(stream: CUstream, mode: cu::CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut cu::CUstreamCaptureStatus, id: *mut u64,
        graph: *mut CUgraph, nodes: *mut *const CUgraphNode, count: *mut usize);
    cuStreamUpdateCaptureDependencies(stream: CUstream, nodes: *mut CUgraphNode, count: usize, flags: c_uint);
    cuGraphDestroy(graph: CUgraph);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphUpload(executable: CUgraphExec, stream: CUstream);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
}

table! { Blas in blas;
    cublasGetProperty(property: blas::libraryPropertyType, value: *mut c_int);
    cublasCreate_v2(handle: *mut cublasHandle_t);
    cublasDestroy_v2(handle: cublasHandle_t);
    cublasSetStream_v2(handle: cublasHandle_t, stream: blas::cudaStream_t);
    cublasSetWorkspace_v2(handle: cublasHandle_t, workspace: *mut c_void, bytes: usize);
    cublasGemmEx(handle: cublasHandle_t, op_a: cublasOperation_t, op_b: cublasOperation_t, m: c_int, n: c_int, k: c_int,
        alpha: *const c_void, a: *const c_void, a_type: cudaDataType, lda: c_int,
        b: *const c_void, b_type: cudaDataType, ldb: c_int,
        beta: *const c_void, c: *mut c_void, c_type: cudaDataType, ldc: c_int,
        compute: blas::cublasComputeType_t, algorithm: blas::cublasGemmAlgo_t);
    cublasGemmStridedBatchedEx(handle: cublasHandle_t, op_a: cublasOperation_t, op_b: cublasOperation_t,
        m: c_int, n: c_int, k: c_int,
        alpha: *const c_void, a: *const c_void, a_type: cudaDataType, lda: c_int, a_stride: i64,
        b: *const c_void, b_type: cudaDataType, ldb: c_int, b_stride: i64,
        beta: *const c_void, c: *mut c_void, c_type: cudaDataType, ldc: c_int, c_stride: i64,
        batch: c_int, compute: blas::cublasComputeType_t, algorithm: blas::cublasGemmAlgo_t);
}

table! { Nvrtc in rtc;
    nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    nvrtcGetNumSupportedArchs(count: *mut c_int);
    nvrtcGetSupportedArchs(capabilities: *mut c_int);
    nvrtcCreateProgram(program: *mut nvrtcProgram, source: *const c_char, name: *const c_char, header_count: c_int,
        headers: *const *const c_char, header_names: *const *const c_char);
    nvrtcDestroyProgram(program: *mut nvrtcProgram);
    nvrtcCompileProgram(program: nvrtcProgram, option_count: c_int, options: *const *const c_char);
    nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize);
    nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize);
    nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
    nvrtcGetPTXSize(program: nvrtcProgram, bytes: *mut usize);
    nvrtcGetPTX(program: nvrtcProgram, ptx: *mut c_char);
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

impl Driver {
    pub fn get() -> Result<&'static Self> {
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // The unversioned name may be the toolkit's stub.
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let library = find::open(name.as_ref())
            .map_err(|_| error!(Device, "no NVIDIA driver was found ({name} cannot be loaded); {DRIVER_REMEDY}"))?;
        let unfit = |cause| error!(Device, "the NVIDIA driver is too old ({}); {DRIVER_REMEDY}", find::explain(&cause));
        Self::resolve(library).map_err(unfit)
    }
}

impl Blas {
    /// The library and its file. The first that loads serves the whole process.
    pub fn get(newest_major: u32) -> Result<&'static (Self, PathBuf)> {
        static BLAS: OnceLock<(Blas, PathBuf)> = OnceLock::new();
        find::CUBLAS.load(&BLAS, newest_major, Self::resolve)
    }
}

impl Nvrtc {
    /// The library and its file. The first that loads serves the whole process.
    pub fn get(newest_major: u32) -> Result<&'static (Self, PathBuf)> {
        static NVRTC: OnceLock<(Nvrtc, PathBuf)> = OnceLock::new();
        find::NVRTC.load(&NVRTC, newest_major, Self::resolve)
    }
}
