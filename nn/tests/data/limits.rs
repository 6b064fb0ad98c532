//! Files and shapes that are far larger than anything meant, and labels that would make a model so.

use tare_nn::data::{Dataset, Values, train_split};
use tare_nn::files::Architecture;
use tempfile::{TempDir, tempdir};

use super::npz::{npy, zip};
use super::*;

/// A file that goes on in zeros, which take no room on disk.
fn vast(folder: &TempDir, name: &str, start: &[u8], bytes: u64) -> PathBuf {
    let path = write(folder, name, start);
    fs::File::options().write(true).open(&path).unwrap().set_len(bytes).unwrap();
    path
}

#[test]
fn a_vast_file_of_the_wrong_kind_is_refused() {
    let folder = tempdir().unwrap();
    let predict = |name, start: &[u8], bytes| predicted(vast(&folder, name, start, bytes), &[1, 5, 5]);
    refused(Architecture::open(vast(&folder, "model.csv", b"1,2\n", 64 << 30)), &["model.csv", "limit of 2 MiB"]);
    refused(predict("zeros", b"", 64 << 30), &["zeros", "not an IDX file"]);
    refused(predict("a.csv", b"1,2\n", 64 << 30), &["a.csv", "limit of 2 GiB"]);
    refused(predict("b.csv", b"1,2\n", 1 << 30), &["b.csv", "not CSV text"]);
    refused(predict("a.bin", b"x", 3073 << 24), &["a.bin", "limit of 16 GiB"]);
    refused(predict("b.bin", b"x", 3073 << 16), &["b.bin", "CIFAR-10"]);
    refused(predict("a.npy", &npy("|u1", &[1 << 35], false, &[]), 33 << 30), &["a.npy", "limit of 16 GiB"]);
}

#[test]
fn rows_and_headers_have_limits() {
    let folder = tempdir().unwrap();
    let open = |file: &[u8]| predicted(write(&folder, "a", file), &[1]);
    refused(open("1,".repeat(1 << 20).as_bytes()), &["line 1", "limit of 1048576"]);
    refused(open(&gzip(&[&b"1\n\""[..], &vec![b'a'; 17 << 20]].concat())), &["line 2", "16 MiB", "never closes"]);
    refused(open(&npy("|u1", &[1; 9], true, &[0])), &["9 axes"]);
    refused(open(&idx_file(&[1; 9], &[0])), &["9 axes"]);
}

#[test]
fn shapes_have_limits() {
    let model = |input: &str, outputs: usize| {
        format!("input = {input}\nlayers = [{{ type = 'linear', out_features = {outputs} }}]").parse::<Architecture>()
    };
    refused(model("[268435457]", 1), &["line 1", "268435456 values"]);
    refused(model("[1, 1, 1, 1, 1, 1, 1, 1]", 1), &["line 1", "7 axes"]);
    refused(model("[1]", 1 << 25), &["33554432 outputs", "limit"]);
    refused(model("[1]", 1).unwrap().with_outputs(1 << 25), &["33554432 outputs"]);
    refused(model(&format!("[1] #{}", " ".repeat(2 << 20)), 1), &["limit of 2 MiB"]);
    let image = Dataset::new(Values::from(vec![0u8]).with_shape([1; 4]), vec![0u32]).unwrap();
    for shape in [[1, 1, 1 << 28], [1, 1 << 14, 1 << 14]] {
        refused(image.clone().resized(shape), &["cannot be converted", "65536 pixels a side"]);
        #[cfg(feature = "images")]
        refused(predicted(fixture("noise.png"), &shape), &["cannot be converted"]);
    }
    assert!(image.resized([3, 4096, 4096]).is_ok());
}

#[test]
fn a_stray_label_is_an_error_that_names_the_sample() {
    let folder = tempdir().unwrap();
    let with = |stray: i32| Vec::from_iter((0..30).map(|at| if at == 17 { stray } else { at % 10 }));
    let csv = |name, labels: &[i32]| {
        let rows = labels.iter().zip(0..).map(|(label, at)| format!("{label},{},0,0,200\n", at % 7));
        write(&folder, name, format!("label,a,b,c,d\n{}", String::from_iter(rows)))
    };
    let images = Loader::new([1, 2, 2]);
    let sound = csv("sound.csv", &with(7));
    for stray in [255, -9999, 1_000_000] {
        let path = csv("a.csv", &with(stray));
        let parts = ["a.csv: line 19", &format!("label {stray} is out of range"), "at most 9"];
        refused(images.open(&path), &parts);
        refused(Loader::for_table().open(&path), &parts);
        refused(images.open_with_test(&sound, &path), &parts);
        let x = npy("|u1", &[30, 2, 2], false, &[200; 120]);
        let y = |stray| npy("<i4", &[30], false, &Vec::from_iter(with(stray).into_iter().flat_map(i32::to_le_bytes)));
        let arrays = [("x.npy", x.clone()), ("y.npy", y(7)), ("x_test.npy", x), ("y_test.npy", y(stray))];
        refused(images.open(write(&folder, "a.npz", zip(&arrays))), &["a.npz:y_test: sample 17", parts[1]]);
    }
    // Some of a larger set's classes, under their own numbers.
    assert_eq!(images.open(csv("a.csv", &[0, 900].repeat(15))).unwrap().classes().len(), 901);
    let codes = csv("a.csv", &[70_000, 90_000].repeat(15));
    refused(images.open(&codes), &["line 2", "number the classes from 0"]);
    assert_eq!(Loader::for_table().open(&codes).unwrap().classes(), ["70000", "90000"]);
}

#[test]
fn a_long_text_reads_alike_wherever_its_pieces_end() {
    let folder = tempdir().unwrap();
    let word = |at: usize| ["😀".repeat(1 + at % 3), "\"é\r\né\"".into()][at % 2].clone();
    let text = String::from_iter((0..9000).map(|at| format!("{},{},7\r\n\r\n", word(at), at % 256)));
    for shift in ["", " ", "  "] {
        let text = format!("\u{feff}label,a,b{shift}\r\n{text}\u{1a}");
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
        for file in [text.as_bytes(), &utf16] {
            let data = Dataset::open(write(&folder, "a.csv", file), [1, 1, 2]).unwrap();
            let split = train_split(&data);
            assert!(pixels(split).into_iter().eq((0..9000).flat_map(|at| [at as u8, 7])) && data.classes().len() == 4);
            assert!((0..9000).all(|at| split.name(at).ends_with(&format!(":{}", 2 + 2 * at + at / 2))));
        }
    }
    let latin = format!("label,a\n{}", "the,1\n".repeat(20_000));
    let data = Dataset::open(write(&folder, "a.csv", [latin.as_bytes(), b"th\xe9,2"].concat()), [1, 1, 1]).unwrap();
    assert_eq!((data.train_len(), data.classes().join(" ")), (20_001, "the thé".into()));
}
