//! The MPI library, which is loaded at run time. Open MPI and the MPICH family differ in the type and the values of
//! their handles, and in nothing else that is used here.

use std::env;
use std::ffi::{c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null_mut, without_provenance_mut};
use std::time::{Duration, Instant};

use libloading::Library;

use crate::device::cuda::api::{Failure, output, table};
use crate::device::cuda::find::{explain, open, variable};
use crate::device::diagnosis::LibraryFound;
use crate::{Result, ensure, error};

const OPEN_MPI: &[&str] = &["libmpi.so.40"];
/// Debian's name, that of MPICH's own builds and its relatives, and Cray's.
const MPICH: &[&str] = &["libmpich.so.12", "libmpi.so.12", "libmpi_cray.so.12"];
const REMEDY: &str = "install Open MPI or MPICH (`apt install openmpi-bin`), load your cluster's module, or name the \
    library in TARE_MPI_LIB";

/// The variables in which launchers give the number of processes, each with the libraries that go with it.
const LAUNCHERS: [(&str, &[&[&str]]); 4] = [
    ("OMPI_COMM_WORLD_SIZE", &[OPEN_MPI]),
    ("PMI_SIZE", &[MPICH, OPEN_MPI]),
    ("SLURM_STEP_NUM_TASKS", EITHER),
    ("WORLD_SIZE", EITHER),
];
const EITHER: &[&[&str]] = &[OPEN_MPI, MPICH];

/// `MPI_THREAD_SERIALIZED`: any thread may call, one at a time.
const SERIALIZED: c_int = 2;
/// Room for any library's version, and for a host's name.
const TEXT_BYTES: usize = 8192;
/// The most elements in one call. It bounds the library's own buffers, and keeps the count within an `int`.
const MOST_ELEMENTS: usize = 4 << 20;
/// A wait gives up the core at each look, and sleeps once it has lasted this long.
const SHORT_WAIT: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);

/// The number of processes that a launcher has started, and the libraries to try.
fn launcher() -> Option<(usize, &'static [&'static [&'static str]])> {
    LAUNCHERS.into_iter().find_map(|(name, libraries)| Some((env::var(name).ok()?.parse().ok()?, libraries)))
}

/// How many processes a launcher has started, this one among them; 1 without a launcher.
pub fn launched() -> usize {
    launcher().map_or(1, |(count, _)| count)
}

/// All the processes. Whoever calls a method that communicates sees to it that the others call it too.
pub trait World: Send {
    fn version(&self) -> Result<String>;

    /// Starts MPI, which can be done once, and gives this process's rank, the number of ranks and the host's name.
    fn start(&mut self) -> Result<(usize, usize, String)>;

    /// Replaces each number with the largest in its place. Waiting for the others takes little processor time.
    fn largest(&mut self, numbers: &mut [i64]) -> Result<()>;

    fn sum(&mut self, values: &mut [f32]) -> Result<()>;

    /// `all` is cut into equal pieces of `len` bytes, of which each rank has filled its own.
    fn gather(&mut self, all: &mut [u8], len: c_int) -> Result<()>;

    fn finish(&mut self);
}

/// The library that goes with the launcher.
pub fn load() -> Result<(Box<dyn World>, LibraryFound)> {
    let names = launcher().map_or(EITHER, |(_, libraries)| libraries).concat();
    let paths = variable("TARE_MPI_LIB").map_or_else(|| names.iter().map(PathBuf::from).collect(), |path| vec![path]);
    let mut causes = Vec::new();
    for path in paths {
        match open(&path) {
            Ok(library) => return identify(library, &path),
            Err(cause) => causes.push(explain(&cause)),
        }
    }
    Err(error!(Device, "MPI was not found ({}); {REMEDY}", causes[0]))
}

fn identify(library: &'static Library, path: &Path) -> Result<(Box<dyn World>, LibraryFound)> {
    let unfit = |cause: &str| error!(Device, "{} is not Open MPI or MPICH ({cause}); {REMEDY}", path.display());
    // SAFETY: only the symbol's address is taken.
    let address = |name: &str| unsafe { library.get::<*mut c_void>(name) }.map(|found| found.expose_provenance());
    let is_open_mpi = address("ompi_mpi_comm_world").is_ok();
    let resolve = || -> Result<Box<dyn World>, libloading::Error> {
        if !is_open_mpi {
            let handles: [c_int; 6] = [0x4400_0000, 0x4c00_040a, 0x4c00_083a, 0x4c00_010d, 0x5800_0003, 0x5800_0001];
            return Ok(Box::new(Mpi::new(library, handles, usize::MAX)?));
        }
        let [world, float, integer, byte, sum, max] =
            ["comm_world", "float", "int64_t", "byte", "op_sum", "op_max"].map(|it| address(&format!("ompi_mpi_{it}")));
        Ok(Box::new(Mpi::new(library, [world?, float?, integer?, byte?, sum?, max?], 1)?))
    };
    let world = resolve().map_err(|cause| unfit(&explain(&cause)))?;
    let text = world.version()?;
    // A library of a third kind would take MPICH's handles for addresses.
    let is_known = is_open_mpi || ["MPICH", "Intel"].iter().any(|family| text.contains(family));
    let words: Vec<_> = text.split(['\n', ',']).next().unwrap_or_default().split_whitespace().collect();
    let version = words.join(" ").replace("Version: ", "");
    if is_known { Ok((world, LibraryFound { path: path.into(), version })) } else { Err(unfit(&version)) }
}

type Buffer = *mut c_void;

// The signatures are the standard's, for handles of the type `H`.
table! { Calls<H>;
    MPI_Get_library_version(text: *mut c_char, len: *mut c_int);
    MPI_Get_processor_name(text: *mut c_char, len: *mut c_int);
    MPI_Init_thread(argument_count: Buffer, arguments: Buffer, required: c_int, provided: *mut c_int);
    MPI_Comm_rank(world: H, rank: *mut c_int);
    MPI_Comm_size(world: H, size: *mut c_int);
    MPI_Allreduce(from: Buffer, to: Buffer, count: c_int, dtype: H, operation: H, world: H);
    MPI_Iallreduce(from: Buffer, to: Buffer, count: c_int, dtype: H, operation: H, world: H, request: *mut H);
    MPI_Test(request: *mut H, is_done: *mut c_int, status: Buffer);
    MPI_Allgather(from: Buffer, sent: c_int, from_type: H, to: Buffer, received: c_int, to_type: H, world: H);
    MPI_Finalize();
}

struct Mpi<H> {
    calls: Calls<H>,
    world: H,
    float: H,
    integer: H,
    byte: H,
    sum: H,
    max: H,
    /// `MPI_IN_PLACE`.
    in_place: usize,
}

impl<H> Mpi<H> {
    fn new(library: &'static Library, handles: [H; 6], in_place: usize) -> Result<Self, libloading::Error> {
        let [world, float, integer, byte, sum, max] = handles;
        Ok(Self { calls: Calls::resolve(library)?, world, float, integer, byte, sum, max, in_place })
    }

    fn in_place(&self) -> Buffer {
        without_provenance_mut(self.in_place)
    }

    fn text(&self, write: unsafe fn(&Calls<H>, *mut c_char, *mut c_int) -> Result<(), Failure>) -> Result<String> {
        let mut bytes = [0u8; TEXT_BYTES];
        // SAFETY: the buffer is as long as the longest text that the libraries allow themselves.
        unsafe { write(&self.calls, bytes.as_mut_ptr().cast(), &mut 0) }?;
        Ok(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned())
    }
}

impl<H: Copy + Default + Send> World for Mpi<H> {
    fn version(&self) -> Result<String> {
        self.text(Calls::MPI_Get_library_version)
    }

    fn start(&mut self) -> Result<(usize, usize, String)> {
        let [mut provided, mut rank, mut size] = [0; 3];
        // SAFETY: the program's arguments are optional, and the calls only write their outputs.
        unsafe {
            self.calls.MPI_Init_thread(null_mut(), null_mut(), SERIALIZED, &mut provided)?;
            self.calls.MPI_Comm_rank(self.world, &mut rank)?;
            self.calls.MPI_Comm_size(self.world, &mut size)?;
        }
        ensure!(provided >= SERIALIZED, Device, "this MPI was built without threads; {REMEDY}");
        Ok((rank as usize, size as usize, self.text(Calls::MPI_Get_processor_name)?))
    }

    fn largest(&mut self, numbers: &mut [i64]) -> Result<()> {
        let Self { world, integer, max, .. } = *self;
        let count = numbers.len() as c_int;
        let numbers = numbers.as_mut_ptr().cast();
        // Larger than either library's `MPI_Status`.
        let mut status = [0u64; 8];
        let began = Instant::now();
        // SAFETY: the numbers stay borrowed until the request is done. MPI ends the process rather than fail before.
        unsafe {
            let mut request = H::default();
            self.calls.MPI_Iallreduce(self.in_place(), numbers, count, integer, max, world, &mut request)?;
            loop {
                match output(|is_done| self.calls.MPI_Test(&mut request, is_done, status.as_mut_ptr().cast()))? {
                    0 if began.elapsed() < SHORT_WAIT => std::thread::yield_now(),
                    0 => std::thread::sleep(NAP),
                    _ => return Ok(()),
                }
            }
        }
    }

    fn sum(&mut self, values: &mut [f32]) -> Result<()> {
        let Self { world, float, sum, .. } = *self;
        values.chunks_mut(MOST_ELEMENTS).try_for_each(|piece| {
            let start = piece.as_mut_ptr().cast();
            // SAFETY: the piece has that many floats.
            Ok(unsafe { self.calls.MPI_Allreduce(self.in_place(), start, piece.len() as c_int, float, sum, world) }?)
        })
    }

    fn gather(&mut self, all: &mut [u8], len: c_int) -> Result<()> {
        let Self { world, byte, .. } = *self;
        // SAFETY: `all` has a piece for each rank.
        Ok(unsafe { self.calls.MPI_Allgather(self.in_place(), len, byte, all.as_mut_ptr().cast(), len, byte, world) }?)
    }

    fn finish(&mut self) {
        // SAFETY: MPI has started, and is not called again. The process has no use for a failure here.
        _ = unsafe { self.calls.MPI_Finalize() };
    }
}
