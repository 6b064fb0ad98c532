//! A stand-in for libcuda, libcublas and libnvrtc, built by the tests with plain `rustc`.
//!
//! It has a finite card, tracks every object, and reports each misuse on standard error. It copies memory and
//! multiplies matrices, but runs no kernel. All three names are links to one file, and so share this state.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Mutex, Once};

unsafe extern "C" {
    fn atexit(handler: extern "C" fn()) -> i32;
    fn calloc(count: usize, size: usize) -> *mut u8;
    fn free(memory: *mut u8);
    fn dlopen(name: *const c_char, flags: i32) -> *mut c_void;
}

const MIB: usize = 1 << 20;
const CARD_BYTES: usize = 512 * MIB;
/// Set in every device address, so that the host cannot follow one by mistake.
const DEVICE_BIT: usize = 1 << 60;
const CUBIN: &[u8] = b"a cubin of the fake driver";
const PTX: &[u8] = b"PTX of the fake driver\0";
const CAPABILITIES: [i32; 8] = [70, 75, 80, 86, 89, 90, 100, 120];

type Outcome = Result<(), i32>;

#[derive(Debug, PartialEq)]
enum Object {
    Memory { allocation: usize, bytes: usize },
    Pinned,
    Stream { capture: Option<Capture> },
    Event { pending: bool },
    Module,
    Graph,
    Executable,
    Blas { stream: usize, workspace: usize },
}

#[derive(Debug, Default, PartialEq)]
struct Capture {
    nodes: Vec<usize>,
    last: Vec<usize>,
}

#[derive(Default)]
struct State {
    context: Option<usize>,
    /// Each with the bytes of the card that it takes.
    objects: BTreeMap<usize, (Object, usize)>,
    /// Each function's module, and the dynamic shared memory that it may have.
    functions: BTreeMap<usize, (usize, u32)>,
    programs: usize,
    /// What was last compiled for, such as `sm_80`.
    architecture: String,
    /// What the context takes, with the kernels that cuBLAS has loaded.
    context_bytes: usize,
    handles: usize,
    calls: Vec<&'static str>,
    /// Calls left until the one that fails, and whether it is to fail for lack of memory.
    fuse: Option<(usize, bool)>,
    failed: Option<&'static str>,
    exited: bool,
}

static STATE: Mutex<Option<State>> = Mutex::new(None);

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

fn with_state<T>(f: impl FnOnce(&mut State) -> T) -> T {
    f(STATE.lock().unwrap().get_or_insert_default())
}

fn setting(name: &str, usual: i32) -> i32 {
    std::env::var(name).map_or(usual, |value| value.parse().unwrap())
}

fn capabilities() -> Vec<i32> {
    CAPABILITIES.into_iter().filter(|&known| known <= setting("FAKE_NVRTC_NEWEST", 120)).collect()
}

impl State {
    fn require(&self, holds: bool, rule: &str) -> Outcome {
        if !holds {
            eprintln!("fake driver: {}: {rule}", self.calls.last().unwrap());
        }
        if holds { Ok(()) } else { Err(400) }
    }

    fn free_bytes(&self) -> usize {
        CARD_BYTES - self.context_bytes - self.objects.values().map(|object| object.1).sum::<usize>()
    }

    fn handle(&mut self) -> usize {
        self.handles += 1;
        self.handles
    }

    unsafe fn create(&mut self, handle: *mut usize, object: Object, bytes: usize) -> Outcome {
        if bytes > self.free_bytes() {
            return Err(2);
        }
        *handle = self.handle();
        self.objects.insert(*handle, (object, bytes));
        Ok(())
    }

    fn get(&mut self, handle: usize) -> Result<&mut Object, i32> {
        self.require(self.objects.contains_key(&handle), "no such object")?;
        Ok(&mut self.objects.get_mut(&handle).unwrap().0)
    }

    fn destroy(&mut self, handle: usize) -> Result<Object, i32> {
        self.get(handle)?;
        Ok(self.objects.remove(&handle).unwrap().0)
    }

    fn capture(&mut self, stream: usize) -> Result<&mut Option<Capture>, i32> {
        match self.get(stream)? {
            Object::Stream { capture } => Ok(capture),
            _ => Err(400),
        }
    }

    fn not_captured(&mut self, stream: usize) -> Outcome {
        let captured = self.capture(stream)?.is_some();
        self.require(!captured, "the stream is being captured")
    }

    fn no_capture(&self) -> Outcome {
        let captured = |object: &(Object, usize)| matches!(object.0, Object::Stream { capture: Some(_) });
        self.require(!self.objects.values().any(captured), "this waits for the whole card during a capture")
    }

    /// Whether work on this stream runs now, rather than becoming a node.
    fn enqueue(&mut self, stream: usize) -> Result<bool, i32> {
        let node = self.handle();
        let Some(capture) = self.capture(stream)? else { return Ok(true) };
        capture.nodes.push(node);
        capture.last = vec![node];
        Ok(false)
    }

    fn memory(&self, address: usize, len: usize) -> Result<*mut u8, i32> {
        let inside = match self.objects.range(..=address).next_back() {
            Some((start, (Object::Memory { bytes, .. }, _))) => address + len <= start + bytes,
            _ => false,
        };
        self.require(inside, "the bytes are outside every allocation").map(|()| (address - DEVICE_BIT) as *mut u8)
    }
}

/// Logs a call, and fails it if its turn has come.
fn enter(name: &'static str, needs_context: bool, body: impl FnOnce(&mut State) -> Outcome) -> i32 {
    let outcome = with_state(|state| {
        state.calls.push(name);
        state.require(!state.exited, "called after the driver's exit handler")?;
        state.require(!needs_context || state.context == Some(CURRENT.get()), "no live context is current")?;
        match state.fuse.take() {
            Some((1, out_of_memory)) => {
                state.failed = Some(name);
                // These give up their object even so, since nobody could ask twice. `cuMemFree` keeps its.
                if ["Destroy", "Release", "Unload", "FreeHost", "EndCapture"].iter().any(|verb| name.contains(verb)) {
                    body(state)?;
                    state.objects.retain(|_, object| name != "cuStreamEndCapture" || object.0 != Object::Graph);
                }
                // No library has the second status, as if it came from a newer one.
                Err(if out_of_memory { 2 } else { 12345 })
            }
            fuse => {
                state.fuse = fuse.map(|(calls, out_of_memory)| (calls - 1, out_of_memory));
                body(state)
            }
        }
    });
    match outcome {
        Err(2) if name.starts_with("cublas") => setting("FAKE_BLAS_FULL", 3),
        outcome => outcome.err().unwrap_or(0),
    }
}

macro_rules! export {
    ($needs_context:literal, $state:ident; $(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            enter(stringify!($name), $needs_context, |#[allow(unused)] $state| Ok($body))
        }
    )*};
}

export! { false, state;
    fn cuInit(_: u32) {
        extern "C" fn shut() {
            with_state(|state| state.exited = true);
        }
        static FIRST: Once = Once::new();
        FIRST.call_once(|| _ = atexit(shut));
        if setting("FAKE_CARDS", 1) == 0 {
            return Err(100);
        }
    }
    fn cuDriverGetVersion(version: *mut i32) { *version = setting("FAKE_DRIVER", 13000) }
    fn cuDeviceGetCount(count: *mut i32) { *count = 1 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: *mut u8, _: i32, _: i32) { name.copy_from(c"Fake card".as_ptr().cast(), 10) }
    fn cuDeviceTotalMem_v2(bytes: *mut usize, _: i32) { *bytes = CARD_BYTES }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, _: i32) {
        *value = match attribute {
            16 => 132,
            18 => setting("FAKE_INTEGRATED", 0),
            75 => setting("FAKE_CAPABILITY", 90) / 10,
            76 => setting("FAKE_CAPABILITY", 90) % 10,
            97 => 227 << 10,
            _ => return Err(1),
        }
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, _: i32) {
        state.require(state.context.is_none(), "the context is retained twice")?;
        *context = state.handle();
        (state.context, state.context_bytes) = (Some(*context), 100 * MIB);
    }
    fn cuDevicePrimaryCtxRelease_v2(_: i32) {
        state.require(state.context.is_some(), "there is no context")?;
        (state.context, state.context_bytes) = (None, 0);
        let left = std::mem::take(&mut state.objects);
        state.require(left.is_empty(), &format!("these outlived their context: {left:?}"))?;
    }
    fn cuCtxSetCurrent(context: usize) {
        state.require(state.context == Some(context), "the context is gone")?;
        CURRENT.set(context);
    }

    fn cublasGetProperty(property: u32, value: *mut i32) { *value = if property == 0 { 13 } else { 0 } }

    fn nvrtcVersion(major: *mut i32, minor: *mut i32) { (*major, *minor) = (13, 0) }
    fn nvrtcGetNumSupportedArchs(count: *mut i32) { *count = capabilities().len() as i32 }
    fn nvrtcGetSupportedArchs(list: *mut i32) { list.copy_from(capabilities().as_ptr(), capabilities().len()) }
    fn nvrtcCreateProgram(program: *mut usize, _: usize, _: usize, _: i32, _: usize, _: usize) {
        state.programs += 1;
        *program = state.handle();
    }
    fn nvrtcDestroyProgram(_: *mut usize) { state.programs -= 1 }
    fn nvrtcCompileProgram(_: usize, _: i32, options: *const *const c_char) {
        state.architecture = CStr::from_ptr(*options).to_str().unwrap().split_once('=').unwrap().1.into();
        let capability = state.architecture.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
        capabilities().contains(&capability).then_some(()).ok_or(5)?;
        // The real one needs a deep stack.
        std::hint::black_box(&mut [0u8; MIB]);
        // The real one opens its sister by name alone.
        if let Ok(sister) = std::env::var("FAKE_SISTER") {
            state.require(!dlopen(CString::new(sister).unwrap().as_ptr(), 1).is_null(), "its sister is not loaded")?;
        }
    }
    fn nvrtcGetProgramLogSize(_: usize, bytes: *mut usize) { *bytes = 1 }
    fn nvrtcGetProgramLog(_: usize, log: *mut u8) { *log = 0 }
    fn nvrtcGetPTXSize(_: usize, bytes: *mut usize) { *bytes = PTX.len() }
    fn nvrtcGetPTX(_: usize, ptx: *mut u8) { ptx.copy_from(PTX.as_ptr(), PTX.len()) }
    fn nvrtcGetCUBINSize(_: usize, bytes: *mut usize) {
        state.require(state.architecture.starts_with("sm_"), "a virtual architecture has no cubin")?;
        *bytes = CUBIN.len();
    }
    fn nvrtcGetCUBIN(_: usize, cubin: *mut u8) { cubin.copy_from(CUBIN.as_ptr(), CUBIN.len()) }
}

export! { true, state;
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        *free = state.free_bytes().saturating_sub(setting("FAKE_PAGE_CACHE_MIB", 0) as usize * MIB);
        *total = CARD_BYTES;
    }
    fn cuMemAlloc_v2(address: *mut usize, bytes: usize) {
        state.require(bytes > 0, "no bytes were asked for")?;
        let taken = bytes.checked_next_multiple_of(2 * MIB).filter(|&taken| taken <= state.free_bytes()).ok_or(2)?;
        let allocation = calloc(bytes + 512, 1) as usize;
        *address = allocation.next_multiple_of(512) + DEVICE_BIT;
        state.objects.insert(*address, (Object::Memory { allocation, bytes }, taken));
    }
    fn cuMemFree_v2(address: usize) {
        state.no_capture()?;
        let Object::Memory { allocation, .. } = state.destroy(address)? else { return Err(1) };
        free(allocation as *mut u8);
    }
    fn cuMemHostAlloc(memory: *mut usize, bytes: usize, _: u32) {
        *memory = calloc(bytes, 1) as usize;
        state.objects.insert(*memory, (Object::Pinned, 0));
    }
    fn cuMemFreeHost(memory: usize) {
        state.no_capture().and(state.destroy(memory))?;
        free(memory as *mut u8);
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: usize) {
        state.not_captured(stream).and(state.memory(to, bytes))?.copy_from(from, bytes)
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, bytes: usize, stream: usize) {
        state.not_captured(stream).and(state.memory(from, bytes))?.copy_to(to, bytes)
    }
    fn cuMemsetD8Async(address: usize, value: u8, bytes: usize, stream: usize) {
        state.not_captured(stream).and(state.memory(address, bytes))?.write_bytes(value, bytes)
    }

    fn cuStreamCreate(stream: *mut usize, _: u32) { state.create(stream, Object::Stream { capture: None }, 0)? }
    fn cuStreamDestroy_v2(stream: usize) { state.not_captured(stream).and(state.destroy(stream))?; }
    fn cuStreamSynchronize(stream: usize) { state.not_captured(stream)? }
    fn cuEventCreate(event: *mut usize, _: u32) { state.create(event, Object::Event { pending: false }, 0)? }
    fn cuEventDestroy_v2(event: usize) { state.destroy(event)?; }
    fn cuEventRecord(event: usize, stream: usize) {
        state.not_captured(stream)?;
        *state.get(event)? = Object::Event { pending: true };
    }
    fn cuEventSynchronize(event: usize) { *state.get(event)? = Object::Event { pending: false } }
    fn cuEventQuery(event: usize) {
        if std::mem::replace(state.get(event)?, Object::Event { pending: false }) == (Object::Event { pending: true }) {
            return Err(600);
        }
    }

    fn cuModuleLoadData(module: *mut usize, image: *const u8) {
        let is_whole = |known: &[u8]| known.iter().enumerate().all(|(at, byte)| *image.add(at) == *byte);
        state.require(is_whole(CUBIN) || is_whole(PTX), "the image is damaged")?;
        state.create(module, Object::Module, MIB / 4)?
    }
    fn cuModuleUnload(module: usize) {
        state.require(!state.objects.values().any(|object| object.0 == Object::Executable), "a graph may use it")?;
        state.destroy(module)?;
    }
    fn cuModuleGetFunction(function: *mut usize, module: usize, _: *const c_char) {
        state.get(module)?;
        *function = state.handle();
        state.functions.insert(*function, (module, 48 << 10));
    }
    fn cuFuncSetAttribute(function: usize, attribute: u32, value: u32) {
        state.require(attribute == 8 && value <= 227 << 10, "no card allows this")?;
        state.functions.get_mut(&function).ok_or(400)?.1 = value;
    }
    fn cuLaunchKernelEx(config: *const Launch, function: usize, _: usize, _: usize) {
        let Launch { blocks: [x, y, z], threads, shared_bytes, stream } = *config;
        let (module, most_shared) = *state.functions.get(&function).ok_or(400)?;
        state.get(module)?;
        state.require((1..1 << 31).contains(&x) && [y, z].iter().all(|n| (1..1 << 16).contains(n)), "a bad grid")?;
        state.require((1..=1024).contains(&threads.iter().product::<u32>()), "a bad block")?;
        state.require(shared_bytes <= most_shared, "more shared memory than the function was allowed")?;
        state.enqueue(stream)?;
    }

    fn cuStreamBeginCapture_v2(stream: usize, _: u32) {
        state.not_captured(stream)?;
        *state.capture(stream)? = Some(Capture::default());
    }
    fn cuStreamGetCaptureInfo_v2(stream: usize, status: *mut u32, _: usize, _: usize,
        nodes: *mut usize, count: *mut usize) {
        let last = &state.capture(stream)?.as_ref().ok_or(401)?.last;
        (*status, *nodes, *count) = (1, last.as_ptr() as usize, last.len());
    }
    fn cuStreamUpdateCaptureDependencies(stream: usize, nodes: *const usize, count: usize, flags: u32) {
        let capture = state.capture(stream)?.as_mut().ok_or(401)?;
        capture.last = (0..count).map(|index| *nodes.add(index)).collect();
        let known = capture.last.iter().all(|node| capture.nodes.contains(node));
        state.require(known && flags == 1, "these are not the capture's nodes")?;
    }
    fn cuStreamEndCapture(stream: usize, graph: *mut usize) {
        state.capture(stream)?.take().ok_or(401)?;
        state.create(graph, Object::Graph, 0)?
    }
    fn cuGraphDestroy(graph: usize) { state.destroy(graph)?; }
    fn cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, _: u64) {
        state.get(graph)?;
        state.create(executable, Object::Executable, MIB)?
    }
    fn cuGraphExecDestroy(executable: usize) { state.destroy(executable)?; }
    fn cuGraphUpload(executable: usize, stream: usize) { state.not_captured(stream).and(state.get(executable))?; }
    fn cuGraphLaunch(executable: usize, stream: usize) { state.not_captured(stream).and(state.get(executable))?; }

    fn cublasCreate_v2(handle: *mut usize) {
        state.no_capture()?;
        if setting("FAKE_BLAS_BROKEN", 0) == 1 {
            return Err(1);
        }
        state.create(handle, Object::Blas { stream: 0, workspace: 0 }, 68 * MIB)?
    }
    fn cublasDestroy_v2(handle: usize) { state.no_capture().and(state.destroy(handle))?; }
    fn cublasSetStream_v2(handle: usize, stream: usize) { *state.get(handle)? = Object::Blas { stream, workspace: 0 } }
    fn cublasSetWorkspace_v2(handle: usize, address: usize, bytes: usize) {
        state.memory(address, bytes)?;
        state.require(address % 256 == 0, "the workspace is not aligned")?;
        let Object::Blas { workspace, .. } = state.get(handle)? else { return Err(7) };
        *workspace = address;
    }
    fn cublasGemmEx(handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: *const f32,
        a: usize, _: u32, lda: i32, b: usize, _: u32, ldb: i32, beta: *const f32, c: usize, _: u32, ldc: i32,
        _: u32, _: i32) {
        multiply(state, handle, 1, [m, n, k], [*alpha, *beta], [(a, op_a, lda, 0), (b, op_b, ldb, 0), (c, 0, ldc, 0)])?
    }
    fn cublasGemmStridedBatchedEx(handle: usize, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: *const f32,
        a: usize, _: u32, lda: i32, next_a: usize, b: usize, _: u32, ldb: i32, next_b: usize, beta: *const f32,
        c: usize, _: u32, ldc: i32, next_c: usize, batch: i32, _: u32, _: i32) {
        let matrices = [(a, op_a, lda, next_a), (b, op_b, ldb, next_b), (c, 0, ldc, next_c)];
        multiply(state, handle, batch as usize, [m, n, k], [*alpha, *beta], matrices)?
    }
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
struct Launch {
    blocks: [u32; 3],
    threads: [u32; 3],
    shared_bytes: u32,
    stream: usize,
}

/// Column-major, as cuBLAS is. Each matrix is its address, operation, leading dimension and batch stride.
unsafe fn multiply(
    state: &mut State,
    handle: usize,
    batch: usize,
    size: [i32; 3],
    [alpha, beta]: [f32; 2],
    matrices: [(usize, u32, i32, usize); 3],
) -> Outcome {
    let Object::Blas { stream, workspace } = *state.get(handle)? else { return Err(7) };
    state.require(workspace != 0, "cuBLAS has no workspace of ours")?;
    // Its kernels are loaded at the first product.
    if state.context_bytes == 100 * MIB {
        state.free_bytes().checked_sub(2 * MIB).ok_or(2)?;
        state.context_bytes += 2 * MIB;
    }
    let (runs, [m, n, k]) = (state.enqueue(stream)?, size.map(|size| size as usize));
    for ((address, operation, leading, next), [rows, columns]) in matrices.into_iter().zip([[m, k], [k, n], [m, n]]) {
        let [rows, columns] = if operation == 0 { [rows, columns] } else { [columns, rows] };
        state.require(leading as usize >= rows, "a leading dimension is too small")?;
        state.memory(address, 1)?;
        if runs {
            state.memory(address, 4 * ((batch - 1) * next + (columns - 1) * leading as usize + rows))?;
        }
    }
    let at = |matrix: usize, index: usize, row: usize, column: usize| {
        let (address, operation, leading, next) = matrices[matrix];
        let (row, column) = if operation == 0 { (row, column) } else { (column, row) };
        ((address - DEVICE_BIT) as *mut f32).add(index * next + column * leading as usize + row)
    };
    // Large products would only take time.
    for place in (0..batch * m * n).take_while(|_| runs && batch * m * n * k < 4096) {
        let (index, row, column) = (place / (m * n), place / n % m, place % n);
        let sum: f32 = (0..k).map(|inner| *at(0, index, row, inner) * *at(1, index, inner, column)).sum();
        let result = at(2, index, row, column);
        *result = alpha * sum + if beta == 0.0 { 0.0 } else { beta * *result };
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(status: i32, text: *mut *const c_char) -> i32 {
    *text = if status == 100 { c"no CUDA-capable device is detected".as_ptr() } else { std::ptr::null() };
    i32::from(status != 100)
}

/// How a test sets and reads the state. The answer is the caller's to keep.
#[unsafe(no_mangle)]
unsafe extern "C" fn fake_ask(question: *const c_char) -> *const c_char {
    let words: Vec<&str> = CStr::from_ptr(question).to_str().unwrap().split(' ').collect();
    let answer = with_state(|state| match words[..] {
        ["calls"] => std::mem::take(&mut state.calls).join(" "),
        ["objects"] => (state.objects.len() + state.programs + usize::from(state.context.is_some())).to_string(),
        ["architecture"] => state.architecture.clone(),
        ["fail", nth, out_of_memory] => {
            state.fuse = Some((nth.parse().unwrap(), out_of_memory == "true"));
            String::new()
        }
        ["failed"] => {
            state.fuse = None;
            state.failed.take().unwrap_or_default().into()
        }
        _ => panic!("{words:?}"),
    });
    CString::new(answer).unwrap().into_raw()
}
