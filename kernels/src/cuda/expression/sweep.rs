//! Launches `sweep.cu`.

use super::{ACCESS, is_aligned, statements, with_formula};
use crate::cuda::Launch;
use crate::cuda::call::{Call, THREADS, source};
use crate::stages::Stages;
use crate::{DType, Sweep};

/// The words in the 4 KiB that a kernel's argument may have.
const ARGUMENT_WORDS: usize = 4096 / size_of::<u64>();
const WIDTH: usize = ACCESS / size_of::<f32>();

/// One launch for as many expressions as an argument has room for.
pub(in crate::cuda) fn lower(sweep: &Sweep, arguments: &[u64]) -> Vec<Launch> {
    let longest = sweep.longest();
    let source = statements::write(&Stages::new(&longest), WIDTH, false, None);
    let operands = longest.operands.len();
    // Beside its addresses, each has two lengths and a first block. Beside the constants, there is the count.
    let capacity = (ARGUMENT_WORDS - source.constants.0.len().max(1) - 1) / (operands + 3);
    let call = Call::new(source!("sweep.cu"), "sweep", DType::F32, WIDTH, longest.shape[0])
        .with_constant("OPERANDS", operands)
        .with_constant("CAPACITY", capacity);
    let call = with_formula(call, &source);

    let launch = |(batch, lens): (usize, &[usize])| {
        let mut call = call.clone().sizes(&[lens.len()]);
        let mut blocks = 0;
        for place in 0..capacity {
            call = call.sizes(&[blocks]);
            blocks += lens.get(place).map_or(0, |len| len.div_ceil(THREADS * WIDTH));
        }
        for (place, &len) in lens.iter().enumerate() {
            let [inputs, outputs] = sweep.arguments_of(batch * capacity + place, arguments);
            let mut pairs = longest.operands.iter().zip(inputs.iter().chain(outputs));
            let aligned = pairs.all(|(operand, &address)| is_aligned(operand, address, WIDTH));
            call = call.pointers(inputs).pointers(outputs).sizes(&[len, if aligned { len - len % WIDTH } else { 0 }]);
        }
        call.sizes(&vec![0; (capacity - lens.len()) * (operands + 2)]).blocks([blocks, 1], THREADS)
    };
    sweep.lens.chunks(capacity).enumerate().map(launch).collect()
}
