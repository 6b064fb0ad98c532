//! A mistake is an error that names the operation and the shapes, before any work and on any device.

use tare_core::trace;
use tare_core::{
    AttentionOptions, ConvOptions, Device, ErrorKind, Init, PadMode, Padding, Param, PoolOptions, Result, Tensor,
    batch_norm,
};

use crate::harness::cpu;

/// What each mistake gave, with the kind and the words that its error should have.
fn mistakes(device: Device) -> Vec<(Result<Tensor>, ErrorKind, &'static [&'static str])> {
    use ErrorKind::{Data, Invalid, Shape};
    let ones = |shape: &[usize]| Tensor::ones(shape, device).unwrap();
    let labels = |values: &[u32]| Tensor::from_indices(values, &[values.len()], device).unwrap();
    let (images, matrix, plain) = (ones(&[2, 4, 5, 6]), ones(&[2, 3]), ConvOptions::default());
    let conv = |weight: &[usize], options| images.conv2d(&ones(weight), None, options);
    let norm = |x: &Tensor| batch_norm(x, [&Param::buffer(&[3], Init::Constant(1.0)); 4], Some(0.1), 1e-5);
    let transposed =
        |weight: &[usize], options, extra: usize| images.conv_transpose2d(&ones(weight), None, options, extra);
    let attend = |options| images.scaled_dot_product_attention(&images, &images, options);
    let unmasked = AttentionOptions::default;
    let row = |values: &[u32]| Tensor::from_indices(values, &[1, values.len()], device).unwrap();
    vec![
        (Tensor::new(&[1.0; 5], &[2, 3], device), Shape, &["[2, 3]", "5"]),
        (Tensor::ones(&[2, 0], device), Shape, &["[2, 0]"]),
        (Tensor::ones(&[1 << 40, 1 << 40], device), Shape, &["1099511627776"]),
        (&matrix + ones(&[4]), Shape, &["add", "[2, 3]", "[4]"]),
        (matrix.matmul(&ones(&[4, 2])), Shape, &["matmul", "[2, 3]", "[4, 2]"]),
        (ones(&[2, 2, 3]).matmul(&ones(&[3, 3, 2])), Shape, &["matmul", "[2, 2, 3]", "[3, 3, 2]"]),
        (matrix.linear(&ones(&[5, 4]), None), Shape, &["linear", "[2, 3]", "[5, 4]"]),
        (matrix.linear(&ones(&[5, 3]), Some(&ones(&[4]))), Shape, &["bias", "[4]", "[5, 3]"]),
        (conv(&[8, 3, 3, 3], plain), Shape, &["conv2d", "[8, 3, 3, 3]", "[2, 4, 5, 6]"]),
        (conv(&[8, 4, 7, 7], plain), Shape, &["conv2d", "[7, 7]", "[2, 4, 5, 6]"]),
        (conv(&[8, 4, 3], plain), Shape, &["conv2d", "[8, 4, 3]"]),
        (conv(&[7, 2, 3, 3], plain.groups(2)), Invalid, &["conv2d", "7", "2 groups"]),
        (conv(&[8, 4, 3, 3], plain.groups(0)), Invalid, &["conv2d", "0 groups"]),
        (conv(&[8, 4, 3, 3], plain.stride(0)), Invalid, &["conv2d", "stride"]),
        (conv(&[8, 4, 3, 3], plain.stride(2).padding(Padding::Same)), Invalid, &["same", "stride"]),
        (matrix.conv2d(&ones(&[1; 4]), None, plain), Shape, &["conv2d", "[2, 3]"]),
        (images.max_pool2d(6), Shape, &["max_pool2d", "[6, 6]", "[2, 4, 5, 6]"]),
        (conv(&[8, 4, 5, 5], plain).and_then(|y| y.max_pool2d(2)), Shape, &["max_pool2d", "[2, 8, 1, 2]"]),
        (images.avg_pool2d(PoolOptions::new(2).padding(2)), Invalid, &["avg_pool2d", "padding"]),
        (norm(&images), Shape, &["batch_norm", "[3]", "[2, 4, 5, 6]"]),
        (norm(&ones(&[1, 3])), Shape, &["batch_norm", "[1, 3]"]),
        (matrix.cross_entropy(&labels(&[0, 1, 2]), 0.0), Shape, &["cross_entropy", "[2, 3]", "[3]"]),
        (matrix.cross_entropy(&labels(&[0, 3]), 0.0), Data, &["label 3", "3 classes"]),
        (matrix.cross_entropy(&ones(&[2]), 0.0), Shape, &["cross_entropy", "labels"]),
        (matrix.embedding(&labels(&[2])), Data, &["index 2", "2 rows"]),
        (labels(&[1]).exp(), Shape, &["exp", "U32"]),
        (matrix.dropout(1.5), Invalid, &["dropout", "1.5"]),
        (matrix.reshape(&[4, 2]), Shape, &["reshape", "[2, 3]", "[4, 2]"]),
        (matrix.permute(&[0, 0]), Shape, &["permute", "[2, 3]"]),
        (matrix.narrow(1, 2, 2), Shape, &["narrow", "[2, 3]"]),
        (matrix.squeeze(0), Shape, &["squeeze", "[2, 3]"]),
        (matrix.expand(&[4, 3]), Shape, &["expand", "[2, 3]", "[4, 3]"]),
        (Tensor::cat(&[&matrix, &ones(&[3, 2])], 0), Shape, &["cat", "[2, 3]", "[3, 2]"]),
        (matrix.sum(&[-3], false), Shape, &["sum", "[2, 3]", "-3"]),
        (matrix.mean(&[1, -1], false), Shape, &["mean", "twice"]),
        (transposed(&[3, 8, 3, 3], plain, 0), Shape, &["conv_transpose2d", "[3, 8, 3, 3]", "[2, 4, 5, 6]"]),
        (transposed(&[4, 8, 3, 3], plain.groups(0), 0), Invalid, &["conv_transpose2d", "0 groups"]),
        (transposed(&[4, 8, 3, 3], plain.stride(2), 2), Invalid, &["conv_transpose2d", "output padding"]),
        (transposed(&[4, 8, 3, 3], plain.padding(usize::MAX), 0), Shape, &["conv_transpose2d", "leaves nothing"]),
        (transposed(&[4, 8, 3, 3], plain.padding(Padding::Same), 0), Invalid, &["conv_transpose2d", "same"]),
        (matrix.scaled_dot_product_attention(&images, &images, unmasked()), Shape, &["attention", "[2, 3]"]),
        (attend(unmasked().allowed(&matrix)), Shape, &["attention", "[2, 3]", "[2, 4, 5, 5]"]),
        (attend(unmasked().key_padding_mask(&ones(&[5, 5]))), Shape, &["key padding", "[5, 5]"]),
        (attend(unmasked().scale(f32::NAN)), Invalid, &["attention", "scale"]),
        (Tensor::stack(&[&matrix, &ones(&[3, 2])], 0), Shape, &["stack", "[2, 3]", "[3, 2]"]),
        (Tensor::stack(&[], 0), Invalid, &["stack"]),
        (matrix.chunk(0, 0).map(|mut parts| parts.remove(0)), Invalid, &["chunk", "0 chunks"]),
        (Tensor::arange(usize::MAX, device), Shape, &["arange"]),
        (ones(&[3]).tril(0), Shape, &["tril", "[3]"]),
        (matrix.where_cond(&matrix, &ones(&[4])), Shape, &["where", "[2, 3]", "[4]"]),
        (matrix.where_cond(&matrix, &labels(&[1])), Shape, &["where", "U32"]),
        (matrix.gather(1, &row(&[0, 3])), Data, &["gather", "index 3", "3 places"]),
        (matrix.gather(0, &row(&[0; 4])), Shape, &["gather", "[1, 4]", "[2, 3]"]),
        (matrix.gather(0, &matrix), Shape, &["gather", "indices"]),
        (matrix.index_select(0, &labels(&[2])), Data, &["index_select", "index 2", "2 places"]),
        (matrix.index_select(0, &row(&[0])), Shape, &["index_select", "[1, 1]"]),
        (matrix.flip(&[1, -1]), Shape, &["flip", "twice"]),
        (matrix.pad(&[1], PadMode::Replicate), Shape, &["pad", "[1]", "[2, 3]"]),
        (matrix.pad(&[3, 0], PadMode::Reflect), Shape, &["pad", "too short", "Reflect"]),
        (matrix.pad(&[0, 4], PadMode::Circular), Shape, &["pad", "too short", "Circular"]),
        (matrix.pad(&[usize::MAX; 2], PadMode::Replicate), Shape, &["pad"]),
        (matrix.pad(&[usize::MAX; 2], PadMode::Constant(0.0)), Shape, &["too large"]),
        (labels(&[1]).pad(&[1, 1], PadMode::Constant(-1.0)), Invalid, &["pad", "-1"]),
        (matrix.var(&[0], 2, false), Shape, &["var", "correction of 2"]),
        (matrix.topk(4, 1).map(|(values, _)| values), Invalid, &["topk", "4", "[2, 3]"]),
        (matrix.multinomial(4, false), Invalid, &["multinomial", "4", "[2, 3]"]),
    ]
}

fn assert_all_explained(device: Device) {
    let fault = |(outcome, kind, words): (Result<Tensor>, ErrorKind, &[&str])| match outcome {
        Err(error) if error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)) => None,
        other => Some(format!("expected {kind:?} with {words:?}, but got {other:?}")),
    };
    let faults: Vec<_> = mistakes(device).into_iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn are_explained_at_once() {
    assert_all_explained(cpu());
}

/// Recording opens no device.
#[test]
fn are_explained_while_planning() {
    for device in [cpu(), Device::cuda(0)] {
        let body = || {
            assert_all_explained(device);
            Ok(())
        };
        trace::record(device, || trace::program(body)).unwrap();
    }
}
