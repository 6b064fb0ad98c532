use proptest::collection::vec;
use proptest::prelude::*;
use tare_nn::data::{Dataset, test_split, train_split};
use tempfile::tempdir;

use super::*;

const SHAPE: [usize; 3] = [3, 5, 6];

pub fn npy(descr: &str, shape: &[usize], fortran: bool, body: &[u8]) -> Vec<u8> {
    let (shape, order): (String, _) =
        (shape.iter().map(|n| format!("{n}, ")).collect(), ["False", "True"][fortran as usize]);
    let text = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
    [&b"\x93NUMPY\x01\x00"[..], &(text.len() as u16).to_le_bytes(), text.as_bytes(), body].concat()
}

pub fn zip(arrays: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut file);
    for (name, array) in arrays {
        let deflated = archive.new_file(*name).compression_method(rawzip::CompressionMethod::DEFLATE);
        let (mut entry, config) = deflated.start().unwrap();
        let mut writer = config.wrap(flate2::write::DeflateEncoder::new(&mut entry, flate2::Compression::fast()));
        writer.write_all(array).unwrap();
        let (encoder, descriptor) = writer.finish().unwrap();
        encoder.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    file
}

fn open(x: Vec<u8>, y: Vec<u8>, loader: Loader) -> Result<Dataset> {
    loader.open(write(&tempdir().unwrap(), "a.npz", zip(&[("x_train.npy", x), ("y_train.npy", y)])))
}

fn one_label() -> Vec<u8> {
    npy("|u1", &[1], false, &[0])
}

#[test]
fn numpys_own_files_agree_whatever_their_type_and_order() {
    for name in ["keras.npz", "int64.npz", "fortran.npz"] {
        let data = Dataset::open(fixture(name), SHAPE).unwrap();
        assert_eq!(
            (pixels(train_split(&data)), labels(train_split(&data))),
            ((0..180).collect(), vec![2, 0]),
            "{name}"
        );
        assert_eq!(data.test_len(), usize::from(name == "keras.npz"));
    }
    for name in ["float16.npz", "float64.npz"] {
        let data = Dataset::open(fixture(name), SHAPE).unwrap();
        assert!(floats(train_split(&data)).into_iter().eq((0..180u8).map(f32::from)), "{name}");
        assert!(data.notes()[0].contains("not divided by 255"));
    }
}

#[test]
fn prediction_takes_the_test_images_or_the_only_array() {
    let data = Dataset::open(fixture("keras.npz"), [1, 4, 4]).unwrap();
    let split = predicted(fixture("keras.npz"), &[1, 4, 4]).unwrap();
    assert_eq!(pixels(&split), pixels(test_split(&data).unwrap()));
    assert!(split.name(0).ends_with("keras.npz:x_test[0]") && split.targets().is_none());
    assert!(pixels(&predicted(fixture("alone.npy"), &SHAPE).unwrap()).into_iter().eq(0..180));
}

#[test]
fn testing_reads_only_the_test_split_and_says_so() {
    let data = Loader::new(SHAPE).open_with_test(fixture("int64.npz"), fixture("keras.npz")).unwrap();
    assert_eq!((data.train_len(), data.test_len()), (2, 1));
    assert!(data.notes().concat().contains("so only that is read"));
}

#[test]
fn an_unclear_channel_axis_needs_the_option() {
    let open = |loader| open(npy("|u1", &[1, 3, 1, 3], false, &[1, 2, 3, 4, 5, 6, 7, 8, 9]), one_label(), loader);
    refused(open(Loader::new([3, 1, 1])), &["x_train", "[3, 1, 3]", "--channels"]);
    assert_eq!(pixels(train_split(&open(Loader::new([3, 1, 1]).channels_last(true)).unwrap())), [4, 5, 6]);
    assert_eq!(pixels(train_split(&open(Loader::new([3, 1, 1]).channels_last(false)).unwrap())), [2, 5, 8]);
}

#[test]
fn what_is_not_a_list_of_images_is_not_enlarged_into_one() {
    let folder = tempdir().unwrap();
    for shape in [&[28, 28, 1][..], &[1, 1, 784], &[1, 784, 1]] {
        let file = write(&folder, "a.npy", npy("|u1", shape, false, &[0; 784]));
        refused(predicted(file, &[1, 28, 28]), &["too small to be images", "first axis"]);
    }
    let rows_of_one_image = write(&folder, "a.csv", format!("{}0\n", "0,".repeat(27)).repeat(28));
    refused(predicted(rows_of_one_image, &[1, 28, 28]), &["28 samples", "too small"]);
}

#[test]
fn a_fourth_channel_of_floats_is_blended_away_only_if_it_is_an_opacity() {
    let open = |pixel: [f32; 4]| {
        let image = npy("<f4", &[1, 4, 1, 1], false, pixel.map(f32::to_le_bytes).as_flattened());
        open(image, one_label(), Loader::new([3, 1, 1]).channels_last(false))
    };
    assert_eq!(floats(train_split(&open([0.0, 0.5, 1.0, 0.5]).unwrap())), [0.5, 0.75, 1.0]);
    assert_eq!(floats(train_split(&open([0.0, 7.0, 200.0, 255.0]).unwrap())), [0.0, 7.0, 200.0]);
    refused(open([10.5, 20.5, 30.5, 900.5]), &["x_train", "sample 0", "900.5", "give the model 4 channels"]);
}

#[test]
fn pixels_that_seem_scaled_already_are_pointed_out() {
    let data = open(npy("|u1", &[1, 1, 2], false, &[0, 1]), one_label(), Loader::new([1, 1, 2])).unwrap();
    assert!(data.notes()[0].contains("divided by 255"));
}

#[test]
fn faults_are_named_with_their_array() {
    let (one, open) = (one_label, |x, y| open(x, y, Loader::new([1])));
    refused(open(one(), npy("|O", &[1], false, &[0])), &["a.npz:y_train", "astype(str)"]);
    refused(Dataset::open(fixture("alone.npy"), SHAPE), &["alone.npy", "savez"]);
    refused(open(one(), npy("<f4", &[1], false, &f32::NAN.to_le_bytes())), &["y_train", "sample 0 is NaN"]);
    refused(open(one(), npy("|b1", &[1, 2], false, &[1, 1])), &["y_train", "one-hot"]);
    refused(open(npy("<f4", &[1], false, &f32::NAN.to_le_bytes()), one()), &["x_train", "sample 0 holds NaN"]);
    refused(open(npy("|u1", &[1 << 40, 28, 28], false, &[0]), one()), &["x_train", "more than the file holds"]);
    refused(open(npy("|u1", &[17 << 20], false, &vec![0; (17 << 20) - 1]), one()), &["more than the file holds"]);
    refused(open(npy("|u1", &[1], false, &vec![0; 1 << 20]), one()), &["x_train", "holds more"]);
    refused(Dataset::open(write(&tempdir().unwrap(), "a", zip(&[("arr_0.npy", one())])), [1]), &["x_train", "arr_0"]);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn what_is_written_is_read(
        [n, a, b] in [1..4usize, 1..4usize, 1..4usize],
        levels in vec(any::<u8>(), 27),
        size in prop::sample::select(vec![2, 4, 8]),
        big: bool,
        fortran: bool,
    ) {
        let place = |at: usize| if fortran { at % n * a * b + at / n % a * b + at / n / a } else { at };
        let wide = |level: u8| (0..size).map(move |byte| if byte == if big { size - 1 } else { 0 } { level } else { 0 });
        let body: Vec<u8> = (0..n * a * b).flat_map(|at| wide(levels[place(at)])).collect();
        let x = npy(&format!("{}i{size}", if big { '>' } else { '<' }), &[n, a, b], fortran, &body);
        let data = open(x, npy("|u1", &[n], false, &levels[..n]), Loader::new([1, a, b])).unwrap();
        prop_assert_eq!(pixels(train_split(&data)), &levels[..n * a * b]);
    }

    #[test]
    fn a_damaged_archive_is_refused_or_read_right(at: prop::sample::Index, byte: u8, cut: bool, name in "keras|int64") {
        let mut file = fs::read(fixture(&format!("{name}.npz"))).unwrap();
        let at = at.index(file.len());
        if cut { file.truncate(at) } else { file[at] = byte }
        if let Ok(data) = Dataset::open(write(&tempdir().unwrap(), "a.npz", file), SHAPE) {
            prop_assert_eq!((pixels(train_split(&data)), labels(train_split(&data))), ((0..180).collect(), vec![2, 0]));
        }
    }

    #[test]
    fn a_damaged_header_never_changes_the_count_of_values(at in 0..80usize, byte in "[0-9(),:' a-z]") {
        let mut file = fs::read(fixture("alone.npy")).unwrap();
        file[at] = byte.as_bytes()[0];
        if let Ok(split) = predicted(write(&tempdir().unwrap(), "a.npy", file), &[90]) {
            prop_assert_eq!(split.len(), 2);
        }
    }
}
