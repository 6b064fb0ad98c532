//! Loads kernels and cuBLAS when they are first needed, and puts launches on a stream.

use std::collections::{HashMap, HashSet};
use std::ffi::{CString, c_int, c_void};
use std::ops::Range;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, LazyLock};

use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t, cudaDataType};
use cudarc::driver::sys::{
    CUfunction, CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig,
    CUmodule, CUstream,
};
use tare_kernels::Target;
use tare_kernels::cuda::{Gemm, Grid, Launch, Module, lower};

use super::api::{Blas, Driver, Failure, output};
use super::compile::{cubins, digest};
use super::gpu::{Account, Gpu};
use super::nccl::Communicator;
use super::watch_for_exit;
use crate::device::{BLAS_WORKSPACE, Call, lock};
use crate::{Error, Result, error};

/// A module's name and definitions tell it from the others, and are quicker to hash than its source.
type ModuleKey = (&'static str, Arc<str>);

fn key(module: &Module) -> ModuleKey {
    (module.name, module.definitions.clone())
}

/// The code that a card holds.
#[derive(Default)]
pub struct Loaded {
    modules: HashMap<ModuleKey, CUmodule>,
    /// Each with the dynamic shared memory that it has been allowed.
    functions: HashMap<(ModuleKey, &'static str), (CUfunction, u32)>,
    blas: Option<(&'static Blas, cublasHandle_t)>,
    pub(super) communicator: Option<Communicator>,
    /// A digest of each function and each kind of product that has run at once.
    launched: HashSet<u64>,
}

impl Loaded {
    /// # Safety
    /// The context is current and idle, and no graph is left.
    pub(super) unsafe fn unload(&mut self, driver: &Driver) -> Vec<Result<(), Failure>> {
        let Self { modules, blas, .. } = std::mem::take(self);
        // SAFETY: each handle is ours, and was just taken out of reach.
        unsafe {
            let handle = blas.map(|(blas, handle)| blas.cublasDestroy_v2(handle));
            handle.into_iter().chain(modules.into_values().map(|module| driver.cuModuleUnload(module))).collect()
        }
    }

    fn has(&self, grid: &Grid) -> bool {
        self.functions.get(&(key(&grid.module), grid.entry)).is_some_and(|f| f.1 >= grid.shared_bytes)
    }
}

pub fn is_product(launch: &Launch) -> bool {
    matches!(launch, Launch::Gemm(_))
}

impl Gpu {
    pub fn run(&self, call: &Call, target: &Target) -> Result<()> {
        static OWNER: LazyLock<Arc<str>> = LazyLock::new(|| "cuBLAS workspace".into());
        let launches = lower(&call.kernel, target, &self.identity.card, &call.arguments, call.scratch).launches;
        self.load(&launches.iter().collect::<Vec<_>>())?;
        // It can go back to the pool at once: whoever takes it next is behind us on the stream.
        let block =
            launches.iter().any(is_product).then(|| self.device.allocate(BLAS_WORKSPACE, &OWNER)).transpose()?;
        let workspace = block.as_ref().map(|block| block.address()..block.address() + BLAS_WORKSPACE as u64);
        launches.iter().try_for_each(|launch| {
            let (account, kind) = match launch {
                Launch::Grid(grid) => (Account::Kernels, digest((key(&grid.module), grid.entry))),
                Launch::Gemm(Gemm { batch, size, matrices: [a, b, _], accumulate, tf32 }) => {
                    (Account::Blas, digest((batch, size, a.transposed, b.transposed, accumulate, tf32)))
                }
                Launch::AllReduce { .. } => (Account::Nccl, 0),
            };
            self.with_room("to launch a kernel", |loaded| {
                let issue = || self.issue(loaded, launch, self.stream, workspace.as_ref(), false);
                if loaded.launched.contains(&kind) {
                    return issue();
                }
                // A first launch can take memory, for code or for the threads' stacks.
                self.measure(account, issue).map(|()| _ = loaded.launched.insert(kind))
            })
        })
    }

    /// Loads the functions of these launches, and creates the cuBLAS handle if one of them needs it.
    pub(super) fn load(&self, launches: &[&Launch]) -> Result<()> {
        let loaded = lock(&self.loaded);
        let needs_handle = loaded.blas.is_none() && launches.iter().copied().any(is_product);
        let grids = launches.iter().filter_map(|it| if let Launch::Grid(grid) = it { Some(grid) } else { None });
        let grids: Vec<&Grid> = grids.filter(|grid| !loaded.has(grid)).collect();
        let mut seen = HashSet::new();
        let is_new = |module: &&Module| !loaded.modules.contains_key(&key(module)) && seen.insert(key(module));
        let modules: Vec<&Module> = grids.iter().map(|grid| &grid.module).filter(is_new).collect();
        drop(loaded);

        if needs_handle {
            self.create_handle()?;
        }
        if grids.is_empty() {
            return Ok(());
        }
        let cubins = cubins(&modules, self.identity.card.capability, self.identity.newest_major)?;
        self.spend(Account::Kernels, "to load the kernels", |loaded| {
            for (module, cubin) in modules.iter().zip(&cubins) {
                // Another thread, or the first attempt, may have loaded it.
                if let std::collections::hash_map::Entry::Vacant(entry) = loaded.modules.entry(key(module)) {
                    // SAFETY: the image is a whole cubin, or PTX with its zero, which the driver copies.
                    let handle = output(|it| unsafe { self.driver.cuModuleLoadData(it, cubin.as_ptr().cast()) });
                    entry.insert(handle.map_err(|failure| Error::from(failure).context(module.name))?);
                }
            }
            grids.iter().try_for_each(|grid| self.load_function(loaded, grid).map_err(|e| e.context(grid.entry)))
        })
    }

    /// Asking for a function is what loads it when loading is lazy.
    fn load_function(&self, loaded: &mut Loaded, grid: &Grid) -> Result<()> {
        if loaded.has(grid) {
            return Ok(());
        }
        let (module, name) = (loaded.modules[&key(&grid.module)], CString::new(grid.entry).unwrap_or_default());
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the name outlives the call.
        let handle = output(|handle| unsafe { self.driver.cuModuleGetFunction(handle, module, name.as_ptr()) })?;
        if grid.shared_bytes > 0 {
            // SAFETY: the driver has just given us this function.
            unsafe { self.driver.cuFuncSetAttribute(handle, attribute, grid.shared_bytes as c_int) }?;
        }
        loaded.functions.insert((key(&grid.module), grid.entry), (handle, grid.shared_bytes));
        Ok(())
    }

    fn create_handle(&self) -> Result<()> {
        let (blas, path) = Blas::get(self.identity.newest_major)?;
        self.with_room("to start cuBLAS", |loaded| {
            if loaded.blas.is_none() {
                // SAFETY: the context is current, and `close` destroys the handle before it.
                let handle = self.measure(Account::Blas, || output(|handle| unsafe { blas.cublasCreate_v2(handle) }));
                watch_for_exit();
                loaded.blas = Some((blas, handle.map_err(|failure| self.blas_refusal(failure, path))?));
            }
            Ok(())
        })
    }

    /// Puts a launch that [`Gpu::load`] has seen on one of the card's two streams. If it `starts_early`, it must be one
    /// of our kernels, which wait for those before them by themselves.
    pub(super) fn issue(
        &self,
        loaded: &Loaded,
        launch: &Launch,
        stream: CUstream,
        workspace: Option<&Range<u64>>,
        starts_early: bool,
    ) -> Result<()> {
        match (launch, loaded.blas.zip(workspace)) {
            (Launch::Grid(grid), _) => {
                let function = loaded.functions[&(key(&grid.module), grid.entry)].0;
                self.launch_grid(function, grid, stream, starts_early).map_err(|error| error.context(grid.entry))
            }
            (Launch::Gemm(gemm), Some(((blas, handle), workspace))) => multiply(blas, handle, gemm, stream, workspace),
            (Launch::Gemm(_), None) => Err(error!(Invalid, "a matrix product was recorded with no cuBLAS workspace")),
            (&Launch::AllReduce { address, len }, _) => {
                let communicator = loaded.communicator.as_ref();
                communicator.ok_or_else(|| error!(Invalid, "NCCL has not been started"))?.sum(address, len, stream)
            }
        }
    }

    fn launch_grid(&self, function: CUfunction, grid: &Grid, stream: CUstream, starts_early: bool) -> Result<()> {
        let mut early = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = CUlaunchConfig {
            gridDimX: grid.blocks[0],
            gridDimY: grid.blocks[1],
            gridDimZ: grid.blocks[2],
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream,
            attrs: &mut early,
            numAttrs: starts_early.into(),
        };
        let mut parameters = [grid.arguments.as_ptr().cast_mut().cast::<c_void>()];
        // SAFETY: the kernel's one parameter is the struct that `arguments` spells out, which the driver copies.
        Ok(unsafe { self.driver.cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), null_mut()) }?)
    }
}

/// cuBLAS is column-major, and so sees each of our matrices transposed: it is asked for `cᵀ = bᵀ aᵀ`.
fn multiply(blas: &Blas, handle: cublasHandle_t, gemm: &Gemm, stream: CUstream, workspace: &Range<u64>) -> Result<()> {
    use cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32};
    use cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
    let int = |size: usize| {
        c_int::try_from(size).map_err(|_| error!(Shape, "a matrix product of {:?} is too large for cuBLAS", gemm.size))
    };
    let pointer = |address: u64| without_provenance_mut::<c_void>(address as usize);
    let ([m, n, k], batch) = (gemm.size.map(int), int(gemm.batch)?);
    let [lda, ldb, ldc] = gemm.matrices.map(|matrix| int(matrix.row_stride));
    let (m, n, k, lda, ldb, ldc) = (m?, n?, k?, lda?, ldb?, ldc?);
    let [a, b, c] = gemm.matrices.map(|matrix| pointer(matrix.address));
    let [op_a, op_b, _] = gemm.matrices.map(|matrix| if matrix.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N });
    let [next_a, next_b, next_c] = gemm.matrices.map(|matrix| matrix.batch_stride as i64);
    let factors = [1.0, f32::from(u8::from(gemm.accumulate))];
    let [alpha, beta] = factors.each_ref().map(|factor| std::ptr::from_ref(factor).cast::<c_void>());
    let compute = if gemm.tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
    let algorithm = cublasGemmAlgo_t::CUBLAS_GEMM_DFALT;
    let real = cudaDataType::CUDA_R_32F;
    // SAFETY: the caller holds the lock on the handle, and the factors are read before the call returns.
    #[rustfmt::skip]
    let outcome = unsafe {
        // In this order, because setting the stream discards the workspace.
        blas.cublasSetStream_v2(handle, stream.cast())?;
        blas.cublasSetWorkspace_v2(handle, pointer(workspace.start), (workspace.end - workspace.start) as usize)?;
        if batch == 1 {
            blas.cublasGemmEx(handle, op_b, op_a, n, m, k, alpha, b, real, ldb, a, real, lda,
                beta, c, real, ldc, compute, algorithm)
        } else {
            blas.cublasGemmStridedBatchedEx(handle, op_b, op_a, n, m, k, alpha, b, real, ldb, next_b,
                a, real, lda, next_a, beta, c, real, ldc, next_c, batch, compute, algorithm)
        }
    };
    Ok(outcome?)
}
