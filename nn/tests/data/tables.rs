//! Tables of measurements and words, as people have them.

use tare_nn::Model;
use tare_nn::data::{Dataset, test_split, train_split};
use tempfile::tempdir;

use super::model::{identity, idle, predictor};
use super::*;

/// A header and 40 rows.
fn table(header: &str, row: impl Fn(usize) -> String) -> String {
    (0..40).fold(format!("{header}\n"), |text, at| text + &row(at) + "\n")
}

fn open_with(text: impl AsRef<[u8]>, loader: Loader) -> Result<Dataset> {
    loader.open(write(&tempdir().unwrap(), "a.csv", text))
}

fn open(text: impl AsRef<[u8]>) -> Result<Dataset> {
    open_with(text, Loader::for_table().hold_out(0.0))
}

fn summary(data: &Dataset) -> String {
    data.summary(&identity(1)).unwrap() + &data.notes().concat()
}

/// A model that passes its inputs through, and has been trained on `data`.
fn trained_on(data: &Dataset) -> Model {
    let model = identity(data.input_shape()[0]);
    idle(&model).fit(data, 1).unwrap();
    model
}

fn read_for(model: &Model, text: &str) -> Result<Vec<f32>> {
    let inputs = Loader::for_model(model)?.inputs(&[write(&tempdir().unwrap(), "b.csv", text)])?;
    tare_nn::predict_split(&predictor(model), &input_splits(&inputs)[0])?.to_vec()
}

fn abc(row: usize) -> String {
    let [a, b, c] = [0, 1, 2].map(|at| if at == row % 3 { 9.5 + row as f32 } else { 0.25 });
    format!("{a},{b},{c},{}", ["x", "y", "z"][row % 3])
}

#[test]
fn columns_are_matched_by_name_and_a_row_alone_is_not_scaled() {
    let model = trained_on(&open(table("a,b,c,label", abc)).unwrap());
    for text in
        ["c,b,a\n3,2,1\n", "id,B,label,extra,C,A\n7,2,?,x,3,1\n", ",c,b,a,\n0,3,2,1,\n", "1,2,3\n", "1.0,2.0,3.0,x\n"]
    {
        assert_eq!(read_for(&model, text).unwrap(), [1.0, 2.0, 3.0], "{text}");
    }
    refused(read_for(&model, "p,q,r\n1,2,3\n"), &["a, b, c", "p, q, r"]);
    refused(read_for(&model, "1,2\n"), &["2 values", "a, b, c"]);
}

#[test]
fn a_repeated_name_does_not_become_that_of_another_column() {
    let model = trained_on(&open(table("a,a,a.1,label", abc)).unwrap());
    assert_eq!(read_for(&model, "a,a,a.1\n1,2,3\n").unwrap(), [1.0, 2.0, 3.0]);
    assert_eq!(read_for(&model, "a.1,a,a\n3,1,2\n").unwrap(), [1.0, 2.0, 3.0]);
}

#[test]
fn a_table_that_was_opened_by_itself_is_evaluated_by_name() {
    let model = trained_on(&open(table("a,b,c,label", abc)).unwrap());
    let reversed = open("label,c,b,a\nz,9,1,1\ny,1,9,1\n").unwrap();
    assert_eq!(predictor(&model).evaluate(&reversed).unwrap().accuracy, Some(1.0));
    let as_bytes = open_with("label,c,b,a\nz,9,1,1\ny,1,9,1\n", Loader::new([3])).unwrap();
    assert_eq!(predictor(&model).evaluate(&as_bytes).unwrap(), predictor(&model).evaluate(&reversed).unwrap());
    refused(predictor(&model).evaluate(&open("label,p,q,r\nz,9,1,1\n").unwrap()), &["a, b, c", "p, q, r"]);
}

#[test]
fn the_label_is_found_where_it_is_clear_and_asked_for_where_it_is_not() {
    let kind = |row: usize| ["cat", "dog"][row % 2];
    type Row<'a> = &'a dyn Fn(usize) -> String;
    let cases: [(&str, Row, &str); 5] = [
        ("x,y,kind", &|row| format!("{row}.5,{}.1,{}", row * 3, kind(row)), "'kind'"),
        ("a,kind,b", &|row| format!("{row}.5,{},{row}.1", kind(row)), "'kind'"),
        ("name,weight,sick", &|row| format!("patient {row},{row}.5,{}", row % 2), "'sick'"),
        ("visits,weight,sick", &|row| format!("{},{row}.5,{}", row % 15, row % 2), "'sick'"),
        ("sex,age,target", &|row| format!("{},{row}.5,{}", kind(row), row % 3), "'target'"),
    ];
    for (header, row, label) in cases {
        let summary = summary(&open(table(header, row)).unwrap());
        assert!(summary.lines().next().unwrap().ends_with(label), "{summary}");
    }
    let passengers = table("sex,age,survived", |row| format!("{},{row}.5,{}", ["M", "F"][row % 2], row % 3 % 2));
    for loader in [Loader::for_table(), Loader::new([2])] {
        refused(open_with(&passengers, loader.clone()), &["'sex', 'survived'", "--label-column"]);
        assert_eq!(open_with(&passengers, loader.label_column("survived")).unwrap().input_shape(), [2]);
    }
    refused(open(table("x,y,kind", |row| format!("{},{},{}", row % 5, row % 3, kind(row)))), &["--label-column"]);
    refused(open(table("label,a", |row| format!("name {row},1"))), &["'label'", "different word"]);
}

#[test]
fn words_truths_and_gaps_become_numbers_and_are_told_of() {
    let text = "size,colour,label,ripe,shop,note\n1,red,1,True,A,\"one\ntwo\"\nNA,green,-1,False,B,three\n\
                5,Blue,1,TRUE,,four\n7,red,,True,A,five\n,red,-1,False,B,six\n";
    for file in [text.into(), gzip(text.as_bytes())] {
        let data = open(file).unwrap();
        assert_eq!(data.classes(), ["-1", "1"]);
        let rows =
            [[1., 0., 0., 1., 1., 0.], [3., 0., 1., 0., 0., 1.], [5., 1., 0., 0., 1., 0.5], [3., 0., 0., 1., 0., 1.]];
        assert_eq!((floats(train_split(&data)), labels(train_split(&data))), (rows.concat(), vec![1, 0, 1, 0]));
        assert!(train_split(&data).name(1).ends_with("a.csv:4"));
        let told =
            ["1 rows have no label", "2 in 'size'", "'note' has a different word", "blue, green, red", "0 for a"];
        assert!(told.iter().all(|part| summary(&data).contains(part)), "{}", summary(&data));
    }
    let model = trained_on(&open(text).unwrap());
    assert_eq!(read_for(&model, "shop,ripe,colour,size\nb,0,pink,\n").unwrap(), [3.0, 0.0, 0.0, 0.0, 0.0, 1.0]);
    refused(read_for(&model, "shop,ripe,colour,size\nb,0,red,big\n"), &["line 2, column 4 (size)", "\"big\""]);
}

#[test]
fn gaps_and_statistics_come_from_the_training_rows_alone() {
    let text =
        table("a,b,label", |row| format!("{},{},{}", row * row, ["", "on", "off"][row % 3], row % 2)) + ",on,0\n";
    let data = open_with(text, Loader::for_table()).unwrap();
    assert_eq!((data.train_len(), data.test_len()), (33, 8));
    let column: Vec<f32> = floats(train_split(&data)).into_iter().step_by(2).collect();
    let mean = column.iter().sum::<f32>() / 33.0;
    let std = (column.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / 33.0).sqrt();

    let model = identity(2).standardize(&data).unwrap();
    idle(&model).fit(&data, 1).unwrap();
    let outputs = read_for(&model, &format!("a,b\n,on\n{},off\n", mean + std)).unwrap();
    assert!(
        outputs.iter().zip([0.0, 1.0, 1.0, 0.0]).all(|(output, wanted)| (output - wanted).abs() < 1e-4),
        "{outputs:?}"
    );
}

#[test]
fn what_cannot_be_read_safely_is_named() {
    let rows = |cell: &'static str| {
        table("a;b;label", move |row| format!("14,23;{};{}", if row == 6 { cell } else { "2" }, row % 2))
    };
    refused(open(rows("1.065")), &["line 8, column 2 (b)", "1.065", "thousands"]);
    refused(open(rows("2O")), &["line 8", "2O", "--ignore-column"]);
    refused(open(rows("1e99")), &["line 8", "too large"]);
    refused(open(table("mass,kind", |row| format!("{}.5 kg,{}", row % 15, row % 2))), &["line 2", "0.5 kg", "units"]);
    let children = table("children,label", |row| format!("{},{}", ["0", "1", "2", "3+"][row % 4], row % 2));
    assert_eq!(open(children).unwrap().input_shape(), [4]);
    refused(open(table("price,label", |row| format!("${row}.50,{}", row % 2))), &["line 2", "$0.50", "units"]);
    refused(
        open(table("a,target", |row| format!("1.5,{}", 25 + 7 * (row % 30)))),
        &["30 different values in 40 rows", "regression", "Dataset::new"],
    );
    refused(open_with(table("a,b,c,label", abc), Loader::new([5])), &["input = [3]", "[5]"]);
    refused(open_with(table("a,b,c,label", abc), Loader::for_table().ignore_column("d")), &["'d'", "a, b, c"]);
    assert_eq!(open_with(rows("2O"), Loader::for_table().ignore_column("B")).unwrap().input_shape(), [1]);
}

#[test]
fn a_model_for_the_numbers_alone_leaves_the_words_out() {
    let text = table("a,city,b,label", |row| format!("{row},{},51,{}", ["Oslo", "Rome", "Lima"][row % 3], row % 2));
    assert_eq!(pixels(train_split(&open_with(&text, Loader::new([2])).unwrap()))[..4], [0, 51, 1, 51]);
    assert_eq!(open_with(&text, Loader::new([5])).unwrap().input_shape(), [5]);
    let model = trained_on(&open_with(&text, Loader::new([2])).unwrap());
    assert_eq!(read_for(&model, "b,a\n510,25.5\n").unwrap(), [0.1, 2.0], "whole numbers were divided, so all are");
}

#[test]
fn a_rows_side_of_the_split_does_not_depend_on_its_place() {
    let held = |text: String| {
        let data = open_with(text, Loader::for_table().seed(3)).unwrap();
        let mut sums: Vec<f32> = floats(test_split(&data).unwrap()).chunks(3).map(|row| row.iter().sum()).collect();
        sums.sort_by(f32::total_cmp);
        sums
    };
    let backwards = |row: usize| abc(39 - row).rsplit(',').collect::<Vec<_>>().join(",");
    assert_eq!(held(table("a,b,c,label", abc)), held(table("label,c,b,a", backwards)));
    assert_eq!(held(table("a,b,c,label", abc)), held(table("A,B,C,Label", abc)));
}

#[test]
fn a_test_file_is_read_as_the_training_file_was() {
    let folder = tempdir().unwrap();
    let train = write(&folder, "train.csv", table("a,b,c,kind", abc));
    let test = write(&folder, "test.csv", "kind,c,a,b\nz,3,1,2\n");
    for loader in [Loader::for_table(), Loader::new([3])] {
        let data = loader.open_with_test(&train, &test).unwrap();
        let test = test_split(&data).unwrap();
        assert_eq!((floats(test), labels(test)), (vec![1.0, 2.0, 3.0], vec![2]));
    }
}

#[test]
fn pixels_stay_images_where_a_table_is_allowed() {
    let open = |stem: &str, cell: &str| {
        let header: String = (0..36).map(|at| format!(",{stem}{at}")).collect();
        let text = table(&format!("label{header}"), |row| format!("{}{}", row % 2, format!(",{cell}").repeat(36)));
        open_with(text, Loader::new([1, 28, 28]).allow_table(true)).unwrap().input_shape().to_vec()
    };
    assert_eq!(open("pixel", "200"), [1, 28, 28]);
    assert_eq!(open("answer", "30"), [36]);
    assert_eq!(open("pixel", "3"), [36]);
    assert_eq!(open("p", "-2.5"), [36]);
}

#[test]
fn an_accent_is_the_same_whether_it_is_joined_to_its_letter_or_not() {
    let cafe = ["caf\u{e9}", "cafe\u{301}"];
    let row =
        |row: usize| format!("{},{row}.5,{}", [cafe[0], cafe[1], "tea"][row % 3], [cafe[row % 2], "tea"][row / 20]);
    let data = open(table("entr\u{e9}e,price,label", row)).unwrap();
    assert_eq!((data.classes().len(), data.input_shape()), (2, &[2][..]));
    assert_eq!(labels(train_split(&data)), [[0; 20], [1; 20]].concat());
    let model = trained_on(&data);
    for word in cafe {
        assert_eq!(read_for(&model, &format!("price,entre\u{301}e\n7,{word}\n")).unwrap(), [0.0, 7.0]);
        let test = open_with(format!("entr\u{e9}e,price,label\ntea,7,{word}\n"), Loader::for_model(&model).unwrap());
        assert_eq!(labels(train_split(&test.unwrap())), [0]);
    }
}

#[test]
fn a_last_row_of_totals_is_no_class() {
    let rows = |kinds: [&str; 2]| table("label,a", |row| format!("{},{row}.5", kinds[row % 2])) + "Total,800\n";
    let data = open(rows(["x", "y"])).unwrap();
    assert_eq!((data.train_len(), data.classes().len()), (40, 2));
    assert!(summary(&data).contains("line 42 (Total)"));
    assert_eq!(open(rows(["Partial", "Total"])).unwrap().train_len(), 41);
}

#[test]
fn a_test_file_that_repeats_training_rows_is_told_of() {
    let folder = tempdir().unwrap();
    let train = write(&folder, "train.csv", table("a,b,c,label", abc));
    let notes = |rows: &str| {
        let test = write(&folder, "test.csv", format!("a,b,c,label\n1,2,3,x\n{rows}"));
        Loader::for_table().open_with_test(&train, test).unwrap().notes().concat()
    };
    assert!(notes(&abc(7)).contains("1 of the 2 test samples are copies"));
    assert!(!notes("").contains("copies"));
}

#[test]
fn an_order_of_channels_that_has_no_effect_is_told_of() {
    let data = open_with(table("a,b,c,label", abc), Loader::for_table().channels_last(true)).unwrap();
    assert!(summary(&data).contains("--channels"));
}
