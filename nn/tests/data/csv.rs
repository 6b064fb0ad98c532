use proptest::collection::vec;
use proptest::prelude::*;
use tare_nn::data::{Dataset, test_split, train_split};
use tempfile::tempdir;

use super::*;

const SHAPE: [usize; 3] = [1, 2, 2];
const PLAIN: &str = "1,0,20,30,255\n0,0,60,70,80\n";

fn open_with(text: impl AsRef<[u8]>, loader: Loader) -> Result<Dataset> {
    loader.open(write(&tempdir().unwrap(), "a.csv", text))
}

fn open(text: impl AsRef<[u8]>) -> Result<Dataset> {
    open_with(text, Loader::new(SHAPE))
}

#[track_caller]
fn is_plain(data: Result<Dataset>) -> bool {
    let data = data.unwrap();
    (pixels(train_split(&data)), labels(train_split(&data))) == (vec![0, 20, 30, 255, 0, 60, 70, 80], vec![1, 0])
}

#[test]
fn every_dialect_gives_the_same_samples() {
    for text in [
        PLAIN,
        "label,p0,p1,p2,p3\r\n1,0,20,30,255\r\n0,0,60,70,80",
        "\u{feff}Label;1x1;1x2;2x1;2x2\n\n1;0;20;30;255;\n;;;;\n0;0,0;60;70;80;\n",
        "My digits, 2024\n\nlabel,p0,p1,p2,p3\n1,0,20,30,255\n0,0,60,70,80\n",
        "sep=;\nDigits;;;;\n1;0;20;30;255\n0;0;60;70;80\n",
        "p0\tp1\tclass\tp2\tp3\r0\t20\t1\t30\t255\r0\t60\t0\t70\t80\r",
        "p0,p1,p2,p3,Ziffer\n0,20,30,255,1\n0,60,70,80,0\n",
        ",label,0,1,2,3\n0,1,0,20,30,255\n1,0,0,60,70,80\n",
        "id,\"a, b\",c,d,e,y\n7,\"0\", 20 ,30,255,1\n8,0,60,70,80,0\n",
        "# label a b c d\n1.0e+00 0.0 2.0e+01  30 2.55e+02\n0 0 60 70 80\n",
        ",1,0,20,30,255\n,0,0,60,70,80\n",
        "label,p10,p2,p1,p3,file\n1,255,20,0,30,a.png\n0,80,60,0,70,b.png\n",
        "dog,0,20,30,255\ncat,0,60,70,80\n",
        "0,20,30,255,dog\n0,60,70,80,cat\n",
    ] {
        assert!(is_plain(open(text)), "{text}");
    }
    assert!(is_plain(open(Vec::from_iter(format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes)))));
    assert_eq!(open(b"caf\xe9,1,2,3,4\nth\xe9,4,3,2,1\n").unwrap().classes(), ["café", "thé"]);
    assert!(
        open("cat,1,2,3,99\nCat,1,2,3,4\ncat,1,2,3,4\n").unwrap().notes()[0].contains("\"Cat\" and \"cat\" are two")
    );
}

#[test]
fn faults_are_named_with_their_line() {
    for (text, parts) in [
        ("1,0,20,30,255\n\n0,0,60,70\n1,1,1,1,1\n", &["a.csv", "line 3 has 4", "have 5 values"][..]),
        ("1,0,20\n0,0,60,70,80\n1,1,1,1,1\n", &["line 1 has 3"]),
        ("1,0,2O,30,255\n0,0,60,70,80\n", &["line 1, column 3", "2O"]),
        ("1,0,20,30,255\n0,0,,70,80\n", &["line 2, column 3", "not a number"]),
        ("1,0,,30,255\n0,0,,70,80\n", &["line 1, column 3", "not a number"]),
        ("label,p0,p1,p2,p3\n1,0,,30,255\n0,0,,70,80\n", &["line 2, column 3 (p1)", "not a number"]),
        ("1,0,20,30,255\n0,0,NaN,70,80\n", &["line 2, column 3", "NaN"]),
        ("1,0,20,30,256\n0,0,60,70,80\n", &["line 1, column 5", "0 to 255"]),
        ("1;0;1,234;3;2\n0;0;6;7;8\n", &["line 1, column 3", "thousands"]),
        ("label,a,b,c,d\n1,0,2,3,4\n9999999,0,6,7,8\n", &["a.csv: line 3", "9999999", "out of range"]),
        ("label,a,b,c,d\r\n\r\n1,0,2,3,4\r\n\r\n0,0,x,7,8\r\n1,0,2,3,4\r\n", &["line 5, column 3 (b)"]),
        ("a,b,c,d,label\n0,2,3,4,cat\n0,6,7,8,\"dog\n0,2,3,4,cat\n", &["line 3", "never closes"]),
        ("1,0,2,3,4\nl,0,6,7,8\n2,0,6,7,8\n", &["line 2", "label \"l\""]),
        ("1,0,2,3,4\nl,0,6,7,8\n", &["line 2", "label \"l\""]),
        ("0,20,30,255\n0,60,70,80\n", &["no label"]),
        ("1,2,3,4,5,6,7\n", &["7 values", "[1, 2, 2]"]),
        ("label,target,a,b,c\n1,1,1,1,1\n", &["'label' or 'target'", "--label-column"]),
        ("label,a,b,c,d\n", &["no rows"]),
        ("", &["no rows"]),
    ] {
        refused(open(text), parts);
    }
}

#[test]
fn a_label_that_seems_to_be_last_needs_the_option() {
    let text = "0,20,30,255,1\n0,60,70,80,0\n";
    refused(open(text), &["last column", "--label-column"]);
    assert!(["last", "5"].iter().all(|column| is_plain(open_with(text, Loader::new(SHAPE).label_column(*column)))));
    refused(open_with(text, Loader::new(SHAPE).label_column("6")), &["'6'"]);
}

#[test]
fn neither_row_numbers_nor_a_tables_first_feature_pass_for_labels() {
    refused(open(String::from_iter((1..30).map(|row| format!("{row},0,0,0,0\n")))), &["column 1 only numbers"]);
    refused(open_with("5,3,0\n4,3,1\n".repeat(3), Loader::new([2])), &["column 1, column 3", "--label-column"]);
}

#[test]
fn a_stray_label_is_pointed_out() {
    assert_eq!(
        open("label,a,b,c,d\n0,1,2,3,99\n77,1,2,3,4\n").unwrap().notes(),
        ["76 of the 78 classes have no training samples"]
    );
}

#[test]
fn fractions_are_taken_as_they_are() {
    assert_eq!(floats(train_split(&open("1;0,5;0;1;0,125\n").unwrap())), [0.5, 0.0, 1.0, 0.125]);
    assert_eq!(floats(train_split(&open("1,0.0,1.0,1.0,0.0\n").unwrap())), [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(floats(train_split(&open_with("y,a,b\n1,300,-2\n", Loader::new([2])).unwrap())), [300.0, -2.0]);
}

#[test]
fn colour_rows_are_planar_unless_told() {
    let open = |loader| pixels(train_split(&open_with("0,1,3,5,7,9,11\n", loader).unwrap()));
    assert_eq!(open(Loader::new([3, 1, 2])), [1, 5, 9, 3, 7, 11]);
    assert_eq!(open(Loader::new([3, 1, 2]).channels_last(true)), [1, 3, 5, 7, 9, 11]);
    let flat = open_with("0,1,2,3,4,5,6,7,8,9,10,11,12\n", Loader::new([12]).channels_last(true)).unwrap();
    assert_eq!(pixels(train_split(&flat)), [1, 4, 7, 10, 2, 5, 8, 11, 3, 6, 9, 12]);
}

#[test]
fn prediction_works_with_labels_or_without() {
    let folder = tempdir().unwrap();
    for text in [PLAIN, "0,20,30,255\n0,60,70,80\n", "label,a,b,c,d\n?,0,20,30,255\n?,0,60,70,80\n"] {
        let split = predicted(write(&folder, "a.csv", text), &SHAPE).unwrap();
        assert_eq!(pixels(&split), [0, 20, 30, 255, 0, 60, 70, 80]);
        assert!(split.name(1).ends_with(&format!("a.csv:{}", text.lines().count())));
    }
}

#[test]
fn a_second_file_can_be_the_test_split() {
    let folder = tempdir().unwrap();
    let [train, test] = [("a.csv", "cat,1,1,1,1\ndog,2,2,2,2"), ("b.csv", "dog,3,3,3,3")]
        .map(|(name, text)| write(&folder, name, text));
    assert_eq!(labels(test_split(&Loader::new(SHAPE).open_with_test(train, test).unwrap()).unwrap()), [1]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn what_is_written_is_read(
        rows in vec((1..10u32, vec(any::<u8>(), 784)), 1..4),
        (delimiter, newline) in (",|;|\t|, ", "\n|\r\n|\n\n"),
        header in 0..3,
        title: bool,
    ) {
        let line = |first: String, rest: Vec<String>| [vec![first], rest].concat().join(&delimiter) + &newline;
        let mut text = if title { format!("Some digits{newline}") } else { String::new() };
        text += &match header {
            0 => String::new(),
            1 => line("label".into(), (0..784).map(|n| format!("pixel{n}")).collect()),
            _ => line("0".into(), (1..785).map(|n| n.to_string()).collect()),
        };
        text.extend(rows.iter().map(|(label, row)| line(label.to_string(), row.iter().map(u8::to_string).collect())));
        let data = open_with(text, Loader::new([1, 28, 28])).unwrap();
        let (classes, images): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        prop_assert_eq!((pixels(train_split(&data)), labels(train_split(&data))), (images.concat(), classes));
    }

    #[test]
    fn no_text_gives_more_samples_than_lines(text in "(([0-9]{1,2}|[a\"é. ;-]|id|y)?(,[0-9a]?){0,5}\n){0,5}") {
        if let Ok(data) = open(&text) {
            prop_assert!(data.train_len() <= text.lines().count() && data.input_shape() == SHAPE);
        }
    }
}

/// Without its empty cell, the row is as long as one that has no label.
#[test]
fn a_gap_in_a_lone_row_does_not_make_its_label_a_pixel() {
    refused(predicted(write(&tempdir().unwrap(), "a.csv", "1,0,,30,255\n"), &SHAPE), &["line 1, column 3"]);
}

#[test]
fn a_message_quotes_only_the_start_of_a_cell() {
    let long = "x".repeat(5000);
    for text in [format!("{PLAIN}1,0,{long},3,4\n"), format!("{PLAIN}{long},0,2,3,4\n")] {
        let message = open(text).map(drop).unwrap_err().to_string();
        assert!(message.contains("line 3") && message.contains(&long[..40]) && !message.contains(&long[..41]));
    }
}
