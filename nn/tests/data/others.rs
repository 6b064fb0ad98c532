//! Arrays under other names, CIFAR-10, and the files that are refused with advice.

use tare_nn::data::{Dataset, test_split, train_split};
use tempfile::tempdir;

use super::npz::{npy, zip};
use super::*;

#[test]
fn arrays_are_found_under_their_usual_names() {
    let open = |names: &[&str]| {
        let names: Vec<String> = names.iter().map(|name| format!("{name}.npy")).collect();
        let array = |at: usize| {
            if at.is_multiple_of(2) {
                npy("|u1", &[2, 1, 1], false, &[7, 8])
            } else {
                npy("|i1", &[2], false, &[1, 255])
            }
        };
        let arrays: Vec<_> = names.iter().enumerate().map(|(at, name)| (&**name, array(at))).collect();
        Dataset::open(write(&tempdir().unwrap(), "a.npz", zip(&arrays)), [1, 1, 1]).unwrap()
    };
    for names in [
        &["x", "y"][..],
        &["X", "y"],
        &["images", "labels"],
        &["train_images", "train_labels", "val_images", "val_labels"],
    ] {
        let data = open(names);
        assert_eq!((pixels(train_split(&data)), labels(train_split(&data))), (vec![7, 8], vec![1, 0]), "{names:?}");
        assert_eq!((data.classes().join(" "), data.test_len()), ("-1 1".into(), names.len() - 2));
    }
    assert_eq!(Dataset::open(fixture("words.npz"), [3, 5, 6]).unwrap().classes(), ["cat", "dog"]);
}

#[test]
fn an_array_of_measurements_is_a_table() {
    let arrays =
        [("x.npy", npy("|u1", &[2, 4], false, &[1, 2, 3, 4, 5, 6, 7, 8])), ("y.npy", npy("|u1", &[2], false, &[2, 4]))];
    let data =
        Loader::new([1, 28, 28]).allow_table(true).open(write(&tempdir().unwrap(), "a.npz", zip(&arrays))).unwrap();
    assert!(data.is_table() && floats(train_split(&data)).into_iter().eq((1..9u8).map(f32::from)));
    assert_eq!(data.classes(), ["2", "4"]);
}

#[test]
fn cifar_records_are_a_label_and_three_planes() {
    let record = |label: u8| [&[label][..], &[10 + label; 1024], &[20; 1024], &[30; 1024]].concat();
    let folder = tempdir().unwrap();
    let first = write(&folder, "batches-bin/data_batch_1.bin", [record(0), record(2)].concat());
    write(&folder, "batches-bin/data_batch_2.bin", record(1));
    write(&folder, "batches-bin/test_batch.bin", record(2));
    write(&folder, "batches-bin/batches.meta.txt", "plane\ncar\nbird\n\n");
    let data = Dataset::open(&folder, [3, 32, 32]).unwrap();
    assert_eq!(data.classes(), ["plane", "car", "bird"]);
    assert_eq!((labels(train_split(&data)), labels(test_split(&data).unwrap())), (vec![0, 2, 1], vec![2]));
    assert_eq!(pixels(train_split(&data))[3072..][..6], [12, 20, 30, 12, 20, 30]);
    assert!(train_split(&data).name(2).ends_with("data_batch_2.bin[0]"));
    assert_eq!(pixels(&predicted(first, &[3, 32, 32]).unwrap()), pixels(train_split(&data))[..2 * 3072]);
    refused(
        Dataset::open(write(&folder, "cut.bin", &record(1)[..3000]), [3, 32, 32]),
        &["cut.bin", "3000 bytes", "CIFAR-10"],
    );
}

#[test]
fn files_that_are_not_read_say_what_to_do() {
    let tar = [&b"photos/"[..], &[0; 250], b"ustar", &[0; 250]].concat();
    for (name, file, advice) in [
        ("a.zip", zip(&[("photos/a.png", vec![0])]), "unpack it"),
        ("a.tar.gz", gzip(&tar), "tar -xf"),
        ("a.tar", tar, "tar -xf"),
        ("a.xlsx", zip(&[("xl/workbook.xml", vec![0])]), "save it as CSV"),
        ("a.xls", vec![0xd0, 0xcf, 0x11, 0xe0], "save it as CSV"),
        ("a.pth", b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.".to_vec(), "safetensors.torch.save_file"),
        ("b.pth", zip(&[("archive/data.pkl", vec![0])]), "safetensors.torch.save_file"),
    ] {
        let folder = tempdir().unwrap();
        let path = write(&folder, name, file);
        refused(Dataset::open(&path, [1]), &[name, advice]);
        refused(predicted(&path, &[1]), &[name, advice]);
        if name.ends_with("pth") {
            refused(super::model::identity(1).load(&path), &[name, advice]);
        }
    }
}
