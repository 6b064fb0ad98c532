//! Image folders as they are unpacked, and splits that stay put.

use tare_nn::Model;
use tare_nn::data::{Dataset, test_split, train_split};
use tare_nn::files::Architecture;

use super::images::{Folder, dot};
use super::model::idle;
use super::npz::{npy, zip};
use super::*;

#[test]
fn splits_and_wrappers_are_not_classes() {
    for (train, others, tested) in [
        ("trainset", &["testset/b"][..], 1),
        ("seg_train/seg_train", &["seg_test/seg_test/b", "seg_pred/seg_pred"], 1),
        ("seg_train", &["seg_test/b", "seg_pred"], 1),
        ("TrainImages", &["ValImages/a"], 1),
        ("photos", &[], 0),
        ("archive/photos/train", &["archive/photos/val/a"], 1),
        ("train/train", &["test/test"], 0),
        ("train", &["test"], 0),
        ("train", &["test/unknown"], 0),
    ] {
        let folders = [format!("{train}/a"), format!("{train}/b")]
            .into_iter()
            .chain(others.iter().map(|other| other.to_string()));
        let data = Folder::with(&folders.map(|folder| folder + "/x.png").collect::<Vec<_>>()).open().unwrap();
        assert_eq!((data.classes().concat(), data.train_len(), data.test_len()), ("ab".into(), 2, tested), "{train}");
    }
}

#[test]
fn a_csv_file_labels_the_images_beside_it() {
    for (place, list) in [
        ("", "file,label\n1.png,dog\n0.png,cat\n2.png,\n"),
        ("images/", "id,breed\n1,dog\n0,cat\n"),
        ("train/", "dog,train\\1.png\ncat,train\\0.png\n"),
    ] {
        let folder = Folder::with(&[0, 1, 2].map(|number| format!("{place}{number}.png")));
        let file = write(&folder.0, "labels.csv", list);
        for data in [folder.open().unwrap(), folder.loader().open(&file).unwrap()] {
            assert_eq!((pixels(train_split(&data)), labels(train_split(&data))), (vec![1, 0], vec![1, 0]), "{list}");
            assert_eq!(data.classes(), ["cat", "dog"]);
        }
    }
    let folder = Folder::with(&["the\u{301}.png", "caf\u{e9}.png"]);
    write(&folder.0, "labels.csv", "file,label\ncafe\u{301}.png,1\nth\u{e9}.png,0\n");
    assert_eq!(pixels(train_split(&folder.open().unwrap())), [1, 0]);
    let folder = Folder::with(&["a.png", "b.png"]);
    write(&folder.0, "labels.csv", "file,label\na.png,1\nb.png,0\nc.png,1\n");
    refused(folder.open(), &["line 4", "c.png", "no image"]);
}

#[test]
fn numbered_folders_match_numbered_labels_by_name() {
    let folder = Folder::with(&Vec::from_iter((0..12).map(|class| format!("train/{class}/x.png"))));
    let arrays =
        [("x.npy", npy("|u1", &[3, 1, 1], false, &[2, 10, 11])), ("y.npy", npy("|u1", &[3], false, &[2, 10, 11]))];
    let data = folder
        .loader()
        .open_with_test(folder.0.path().join("train"), write(&folder.0, "test.npz", zip(&arrays)))
        .unwrap();
    let names: Vec<_> =
        labels(test_split(&data).unwrap()).into_iter().map(|label| &data.classes()[label as usize]).collect();
    assert_eq!(names, ["2", "10", "11"]);
}

#[test]
fn a_class_is_the_same_with_its_accent_joined_or_apart() {
    let (joined, apart) = ("th\u{e9}", "the\u{301}");
    for (one, other) in [(joined, apart), (apart, joined)] {
        let folder = Folder::with(&["train/a/x.png", &format!("train/{one}/x.png"), &format!("val/{other}/x.png")]);
        let data = folder.open().unwrap();
        assert_eq!(labels(test_split(&data).unwrap()), [1]);
        assert_eq!(labels(train_split(&data.with_classes([other, "a"]).unwrap())), [1, 0]);

        // With a capital beside it, ignoring the case would not find it.
        let folder = Folder::with(&["1/TH\u{c9}/x.png", &format!("1/{one}/x.png"), &format!("2/{other}/x.png")]);
        let data = folder.loader().open_with_test(folder.0.path().join("1"), folder.0.path().join("2")).unwrap();
        assert_eq!(labels(test_split(&data).unwrap()), [1]);
    }
    let folder = Folder::with(&["a", apart, joined].map(|class| format!("{class}/x.png")));
    let data = folder.open().unwrap();
    assert_eq!((data.classes().len(), labels(train_split(&data))), (2, vec![0, 1, 1]));
}

fn trained_on(data: &Dataset) -> Model {
    let text = "input = [1, 1, 1]\nlayers = [{ type = 'flatten' }, { type = 'linear', out_features = 2 }]";
    let model = text.parse::<Architecture>().unwrap().build().unwrap();
    idle(&model).fit(data, 1).unwrap();
    model
}

#[test]
fn a_sample_that_was_trained_on_is_never_tested_on_unannounced() {
    let folder = Folder::with(&Vec::from_iter((0..100).map(|n| format!("{}/{n}.png", n % 2))));
    let first = folder.loader().seed(7).open(&folder.0).unwrap();
    let model = trained_on(&first);
    for level in 100..120 {
        write(&folder.0, format!("0/-{level}.png"), dot(level));
    }
    let continuing = || folder.loader().continuing(model.description());
    let again = continuing().open(&folder.0).unwrap();
    let mut tested = pixels(test_split(&again).unwrap());
    let count = tested.len();
    tested.retain(|&level| level < 100);
    assert_eq!(tested, pixels(test_split(&first).unwrap()));
    assert!(!again.notes().concat().contains("warning"));

    let unaware = folder.open().unwrap();
    assert_eq!(
        super::model::predictor(&model).evaluate(&unaware).unwrap(),
        super::model::predictor(&model).evaluate(&again).unwrap()
    );
    assert_eq!(idle(&model).fit(&unaware, 1).unwrap().test.unwrap().samples, count);
    for loader in
        [continuing().hold_out(0.5), Loader::for_model(&model).unwrap().cache_dir(folder.0.path().join(".cache"))]
    {
        assert!(loader.open(&folder.0).unwrap().notes().concat().contains("have been trained on some"));
    }
}

#[test]
fn one_class_that_outweighs_the_others_is_pointed_out() {
    let folder = Folder::with(&Vec::from_iter((0..50).map(|n| format!("{}/{n}.png", if n < 47 { "a" } else { "b" }))));
    assert!(folder.open().unwrap().notes().concat().contains("Always answering 'a' scores 93%"));
    let names = ["a", "b"].map(|letter| letter.repeat(250));
    let folder = Folder::with(&Vec::from_iter((0..50).map(|n| format!("{}/{n}.png", names[n / 47]))));
    let notes = folder.open().unwrap().notes().concat();
    assert!(notes.contains("unbalanced") && !names.iter().any(|name| notes.contains(name)), "{notes}");
}
