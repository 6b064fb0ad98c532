use tare_core::{DType, error};
use tare_nn::data::{Dataset, Source, Values, fingerprint, host_bytes, random, test_split, train_split};

use super::*;

fn image<T>(levels: Vec<T>, [c, h, w]: [usize; 3]) -> Dataset
where
    Values: From<Vec<T>>,
{
    let levels = Values::from(levels).with_shape([1, c, h, w]);
    Dataset::new(levels, <Values as From<Vec<u32>>>::from(vec![0])).unwrap()
}

fn counting(labels: Vec<u32>) -> Dataset {
    Dataset::new((0..labels.len() as u8).collect::<Vec<_>>(), labels).unwrap()
}

#[test]
fn images_reach_the_trainer_channels_last_and_flatten_channels_first() {
    let data = image(vec![1u8, 2, 3, 4, 5, 6], [3, 1, 2]);
    assert_eq!(pixels(train_split(&data)), [1, 3, 5, 2, 4, 6]);
    let flat = data.resized([6]).unwrap();
    assert_eq!(pixels(train_split(&flat)), [1, 2, 3, 4, 5, 6]);
    assert_eq!(pixels(train_split(&flat.resized([3, 1, 2]).unwrap())), [1, 3, 5, 2, 4, 6]);
    assert_eq!(floats(train_split(&image(vec![1f32, 2.0, 3.0, 4.0], [2, 2, 1]))), [1.0, 3.0, 2.0, 4.0]);
}

#[test]
fn fill_gathers_in_the_order_asked() {
    let data = counting(vec![0, 7, 7, 2]);
    let (split, mut out) = (train_split(&data), [9; 4]);
    split.inputs().fill(&[3, 0, 3], &mut out).unwrap();
    assert_eq!(out, [3, 0, 3, 9]);
    refused(split.inputs().fill(&[4], &mut out), &["no sample 4"]);
    refused(split.inputs().fill(&[0; 5], &mut out), &["cannot hold"]);
    assert_eq!(split.targets().unwrap().largest().unwrap(), Some((7, 1)));
    assert_eq!((data.classes().len(), host_bytes(&data)), (8, 20));
}

#[test]
fn mistakes_in_arrays_are_named() {
    let three = || vec![0f32; 3];
    refused(Dataset::new(Values::from(three()).with_shape([2, 2]), three()), &["inputs", "3 values", "[2, 2]"]);
    refused(Dataset::new(three(), vec![0u32; 2]), &["3 samples but 2 labels"]);
    refused(Dataset::new(three(), vec![0u8; 3]), &["u32", "not u8"]);
    refused(Dataset::new(three(), vec![0, u32::MAX, 0]), &["sample 1", "out of range"]);
    refused(Dataset::new(Vec::<f32>::new(), three()), &["no samples"]);
    let regression = Dataset::new(three(), three()).unwrap();
    assert!(regression.classes().is_empty());
    refused(regression.with_test(counting(vec![0])), &["F32", "U8"]);
}

#[test]
fn holding_out_is_seeded_and_even_across_classes() {
    let split = |seed| counting((0..100).map(|row| u32::from(row >= 80)).collect()).hold_out(0.25, seed).unwrap();
    let data = split(1);
    let (train, test) = (train_split(&data), test_split(&data).unwrap());
    assert_eq!(labels(test), [vec![0; 20], vec![1; 5]].concat());
    assert_eq!(test.name(3), format!("sample {}", pixels(test)[3]));
    let mut all = [pixels(train), pixels(test)].concat();
    all.sort();
    assert!(all.into_iter().eq(0..100));
    assert_eq!(fingerprint(&data), fingerprint(&split(1)));
    assert_ne!(pixels(test), pixels(test_split(&split(2)).unwrap()));
}

#[test]
fn classes_are_matched_by_name() {
    let named = |names: &[&str]| counting(vec![0, 1]).with_classes(names);
    let data = named(&["cat", "dog", "eel"]).unwrap().with_test(named(&["eel", "cat"]).unwrap()).unwrap();
    assert_eq!(labels(test_split(&data).unwrap()), [2, 0]);
    refused(data.with_classes(["cat", "dog"]), &["sample 0", "'eel'"]);
    refused(named(&["cat"]), &["sample 1", "'1'"]);
    assert_eq!(counting(vec![0]).with_test(counting(vec![2])).unwrap().classes(), ["0", "1", "2"]);
}

#[test]
fn resizing_covers_crops_and_converts() {
    let resized =
        |levels: &[u8], from, to: [usize; 3]| pixels(train_split(&image(levels.to_vec(), from).resized(to).unwrap()));
    assert_eq!(resized(&[1, 2, 3, 4, 5], [1, 1, 5], [3, 1, 2]), [2, 2, 2, 3, 3, 3]);
    assert_eq!(resized(&[0, 200], [1, 1, 2], [1, 2, 4]), [0, 50, 150, 200, 0, 50, 150, 200]);
    assert_eq!(resized(&[255, 0, 0], [3, 1, 1], [1, 1, 1]), [76]);
    assert_eq!(resized(&[0, 0, 255, 0], [2, 1, 2], [1, 1, 2]), [0, 255], "transparency is white");
    let stripes: Vec<u8> = (0..900).map(|at| if at % 3 == 1 { 255 } else { 0 }).collect();
    assert_eq!(resized(&stripes, [1, 30, 30], [1, 10, 10])[55], 85, "shrinking averages");
    assert_eq!(floats(train_split(&image(vec![-1f32, 1.0], [1, 2, 1]).resized([1, 4, 2]).unwrap()))[2], -0.5);
    refused(image(vec![0u8; 5], [5, 1, 1]).resized([3, 1, 1]), &["[5, 1, 1]", "[3, 1, 1]"]);
    refused(image(vec![0u8], [1, 1, 1]).resized([28, 28, 1]), &["the 28 channels"]);
    refused(image(vec![0u8], [1, 1, 1]).resized([3, usize::MAX, 9]), &["must hold"]);
}

#[test]
fn a_source_is_read_on_demand_and_checked() {
    struct Planes;
    impl Source for Planes {
        fn samples(&self) -> usize {
            3
        }
        fn input(&self, index: usize) -> Result<Values> {
            match index {
                0 => Ok(Values::from(vec![1u8, 2, 3, 4]).with_shape([2, 1, 2])),
                1 => Ok(vec![0u8; 4].into()),
                _ => Err(error!(Io, "gone")),
            }
        }
        fn target(&self, index: usize) -> Result<Values> {
            Ok((index as u32).into())
        }
    }
    let data = Dataset::from_source(Planes).unwrap();
    let inputs = train_split(&data).inputs();
    assert_eq!((bytes(inputs, 1), data.classes().len()), (vec![1, 3, 2, 4], 3));
    let derived = data.clone().resized([2, 2, 4]).unwrap();
    assert!(train_split(&derived).inputs().may_vary() && !train_split(&counting(vec![0])).inputs().may_vary());
    refused(inputs.fill(&[1], &mut [0; 4]), &["sample 1", "[4]", "[2, 1, 2]"]);
    refused(inputs.fill(&[2], &mut [0; 4]), &["sample 2: gone"]);
}

#[test]
fn random_data_follows_its_seed() {
    let [a, again, b] = [1, 1, 2].map(|seed| random(200, &[3, 2, 2], 5, seed).unwrap());
    assert_eq!(train_split(&a).inputs().dtype(), DType::U8);
    assert_eq!(pixels(train_split(&a)), pixels(train_split(&again)));
    assert_ne!(pixels(train_split(&a)), pixels(train_split(&b)));
    assert_eq!(labels(train_split(&a)).into_iter().max(), Some(4));
}

#[test]
fn batches_hold_every_column_in_pytorchs_order() {
    let images = Values::from((0..30).collect::<Vec<u8>>()).with_shape([5, 3, 1, 2]);
    let tokens = Values::from((0..10).collect::<Vec<u32>>()).with_shape([5, 2]);
    let data = Dataset::from_columns([images, tokens], [vec![0.5f32, 1.5, 2.5, 3.5, 4.5].into()]).unwrap();
    let batches: Vec<_> = data.batches(2).map(Result::unwrap).collect();
    assert_eq!(batches.iter().map(|batch| batch[0].shape()[0]).collect::<Vec<_>>(), [2, 2, 1]);
    let [images, tokens] = batches[1].inputs() else { panic!("there are two inputs") };
    assert_eq!(images.shape(), [2, 3, 1, 2]);
    assert!(images.to_vec().unwrap().into_iter().eq((12..24u8).map(|level| f32::from(level) / 255.0)));
    assert_eq!(tokens.to_indices().unwrap(), [4, 5, 6, 7]);
    assert_eq!(batches[1].targets()[0].to_vec().unwrap(), [2.5, 3.5]);
    assert_eq!(data.batches(2).full_only().count(), 2);
}

#[test]
fn shuffled_batches_follow_their_seed_and_miss_no_sample() {
    let data = counting((0..50).collect());
    let order = |seed| data.batches(8).shuffle(seed).flat_map(|batch| batch.unwrap()[1].to_indices().unwrap());
    assert!(order(1).eq(order(1)) && order(1).ne(order(2)));
    assert!(std::collections::BTreeSet::from_iter(order(1)).into_iter().eq(0..50));
}

#[test]
fn batches_that_cannot_be_had_are_one_error() {
    let data = counting(vec![0, 1]);
    for (mut batches, cause) in [
        (data.batches(0), "at least 1"),
        (data.batches(3).full_only(), "fill one batch"),
        (data.test_batches(1), "no test"),
    ] {
        refused(batches.next().unwrap(), &[cause]);
        assert!(batches.next().is_none());
    }
    refused(Dataset::from_columns([], []), &["at least one input"]);
    refused(Dataset::from_columns([vec![0u8; 2].into(), vec![0u8; 3].into()], []), &["[2, 3]"]);
}

#[test]
fn a_trainer_and_a_predictor_point_to_a_step_for_other_columns() {
    let column = || Values::from(vec![0f32; 2]).with_shape([2, 1]);
    let model = tare_nn::Model::new(tare_nn::Linear::new(1, 1));
    let trainer = tare_nn::Trainer::new(&model, tare_nn::Sgd::new(0.1));
    let pair = Dataset::from_columns([column(), column()], [column()]).unwrap();
    refused(trainer.fit(&pair, 1), &["`Step`", "has 2 and 1"]);
    refused(trainer.plan(&Dataset::from_columns([column()], []).unwrap()), &["`Step`", "has 1 and 0"]);
    refused(tare_nn::Predictor::new(&model).evaluate(&pair), &["`Step`"]);
}
