use proptest::collection::vec;
use proptest::prelude::*;
use tare_nn::data::{Dataset, Mnist, fingerprint, test_split, train_split};
use tempfile::tempdir;

use super::*;

const IMAGES: &str = "train-images-idx3-ubyte";
const LABELS: &str = "train-labels-idx1-ubyte";

fn open(images: &[u8], labels: &[u8], shape: &[usize]) -> Result<Dataset> {
    let folder = tempdir().unwrap();
    write(&folder, IMAGES, images);
    write(&folder, LABELS, labels);
    Dataset::open(&folder, shape)
}

#[test]
fn the_bundled_sample_is_the_start_of_mnist() {
    let data = Mnist::sample().unwrap();
    assert_eq!(labels(train_split(&data))[..8], [5, 0, 4, 1, 9, 2, 1, 3]);
    assert_eq!(labels(test_split(&data).unwrap())[..8], [7, 2, 1, 0, 4, 1, 4, 9]);
    assert_eq!(bytes(train_split(&data).inputs(), 1).iter().map(|&level| u32::from(level)).sum::<u32>(), 27_525);
    let folder = Dataset::open(concat!(env!("CARGO_MANIFEST_DIR"), "/data"), [1, 28, 28]).unwrap();
    assert_eq!(fingerprint(&folder), fingerprint(&data));
}

#[test]
fn every_spelling_gives_the_same_samples() {
    let body: Vec<u8> = (0..12).collect();
    let nested = ["@-idx#-ubyte/@-idx#-ubyte", "raw/@-idx#-ubyte"];
    for name in ["@-idx#-ubyte", "@.idx#-ubyte", "emnist-digits-@-idx#-ubyte"].into_iter().chain(nested) {
        for (zipped, suffix) in [(false, ""), (true, ".gz"), (true, ""), (false, ".gz")] {
            let folder = tempdir().unwrap();
            for split in ["train", "t10k"] {
                for (kind, rank, file) in
                    [("images", "3", idx_file(&[2, 2, 3], &body)), ("labels", "1", idx_file(&[2], &[1, 0]))]
                {
                    let name = name.replace('@', &format!("{split}-{kind}")).replace('#', rank) + suffix;
                    write(&folder, name, if zipped { gzip(&file) } else { file });
                }
            }
            write(&folder, "._train-images-idx3-ubyte", "junk");
            let data = Dataset::open(&folder, [1, 2, 3]).unwrap();
            for split in [train_split(&data), test_split(&data).unwrap()] {
                assert_eq!((pixels(split), labels(split)), (body.clone(), vec![1, 0]), "{name}{suffix}");
            }
        }
    }
}

#[test]
fn faults_are_named_with_their_file() {
    let (images, two) = (idx_file(&[2, 2, 2], &[0; 8]), idx_file(&[2], &[0, 1]));
    refused(open(&images[..23], &two, &[1, 2, 2]), &[IMAGES, "cut short", "8 bytes, not 7"]);
    refused(open(&images, &idx_file(&[3], &[0; 3]), &[1, 2, 2]), &[IMAGES, LABELS, "2 samples but 3 labels"]);
    refused(open(&[&images[..], &[0]].concat(), &two, &[1, 2, 2]), &[IMAGES, "holds more"]);
    refused(open(b"<html>", &two, &[1, 2, 2]), &[IMAGES, "not an IDX file", "<htm"]);
    refused(open(&idx_file(&[0, 2, 2], &[]), &two, &[1, 2, 2]), &[IMAGES, "no samples"]);
    refused(open(&images, &two, &[5]), &[IMAGES, "[2, 2]", "[5]"]);
    let mut wrong_sum = gzip(&images);
    *wrong_sum.iter_mut().nth_back(5).unwrap() ^= 1;
    refused(open(&wrong_sum, &two, &[1, 2, 2]), &[IMAGES, "damaged"]);

    let folder = tempdir().unwrap();
    write(&folder, IMAGES, &images);
    refused(Dataset::open(&folder, [4]), &["no IDX file of training labels"]);
    write(&folder, format!("other-{IMAGES}"), &images);
    refused(Dataset::open(&folder, [4]), &["both", "other-"]);
}

#[test]
fn a_header_that_claims_too_much_is_refused_before_the_allocation() {
    let one = idx_file(&[1], &[0]);
    refused(open(&idx_file(&[u32::MAX; 3], &[]), &one, &[4]), &["claims a shape"]);
    refused(open(&gzip(&idx_file(&[u32::MAX, 28, 28], &[0; 99])), &one, &[4]), &["more than the file holds"]);
    let bomb = gzip(&idx_file(&[18, 1024, 1024], &vec![0; 17 << 20]));
    refused(open(&[bomb, gzip(&[1; 9]).repeat(100)].concat(), &one, &[4]), &["more than the file holds"]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn what_is_written_is_read([n, h, w] in [1..5usize, 1..6, 1..6], body in vec(any::<u8>(), 100), zip: bool) {
        let images = idx_file(&[n as u32, h as u32, w as u32], &body[..n * h * w]);
        let images = if zip { gzip(&images) } else { images };
        let data = open(&images, &idx_file(&[n as u32], &body[..n]), &[1, h, w]).unwrap();
        prop_assert_eq!(pixels(train_split(&data)), &body[..n * h * w]);
        prop_assert!(labels(train_split(&data)).into_iter().eq(body[..n].iter().map(|&label| u32::from(label))));
    }

    #[test]
    fn damage_is_an_error_or_leaves_the_count(at in 0..28usize, byte in 0..16u8, keep in 0..60usize, zip: bool) {
        let mut images = idx_file(&[2, 2, 3], &[7; 12]);
        images[at] = byte;
        let whole = if zip { gzip(&images) } else { images };
        if let Ok(data) = open(&whole[..keep.min(whole.len())], &idx_file(&[2], &[0, 1]), &[1, 2, 3]) {
            prop_assert!(keep >= 28 && data.train_len() == 2);
        }
    }
}
