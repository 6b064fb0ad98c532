use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use proptest::prelude::*;
use rayon::prelude::*;
use tare_nn::data::{Dataset, fingerprint, test_split, train_split};
use tempfile::{TempDir, tempdir};

use super::*;

/// A PNG of one grey pixel.
pub fn dot(level: u8) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    image::GrayImage::from_pixel(1, 1, [level].into()).write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

/// An image folder with a cache of its own.
pub struct Folder(pub TempDir, TempDir);

impl Folder {
    /// The images are dots whose levels count from 0.
    pub fn with(names: &[impl AsRef<Path>]) -> Self {
        let folder = Self(tempdir().unwrap(), tempdir().unwrap());
        names.iter().zip(0..).for_each(|(name, level)| drop(write(&folder.0, name, dot(level))));
        folder
    }

    pub fn loader(&self) -> Loader {
        Loader::new([1, 1, 1]).cache_dir(self.1.path())
    }

    pub fn open(&self) -> Result<Dataset> {
        self.loader().open(&self.0)
    }

    /// The training pixels, and how many images were decoded to open them.
    fn open_counting(&self) -> (Vec<u8>, u64) {
        let count = Arc::new(AtomicU64::new(0));
        let seen = count.clone();
        let data =
            self.loader().on_progress(move |progress| seen.store(progress.done, Ordering::Relaxed)).open(&self.0);
        (pixels(train_split(&data.unwrap())), count.load(Ordering::Relaxed))
    }

    fn cache_file(&self, ending: &str) -> PathBuf {
        fs::read_dir(self.1.path().join("images")).unwrap().next().unwrap().unwrap().path().with_extension(ending)
    }
}

#[test]
fn every_form_of_a_picture_decodes_alike_and_upright() {
    let split = predicted(fixture("forms"), &[3, 16, 32]).unwrap();
    assert_eq!(split.len(), 18);
    for (index, image) in pixels(&split).chunks(3 * 16 * 32).enumerate() {
        let name = split.name(index);
        let wanted = match Path::new(&name).file_name().unwrap().to_string_lossy().starts_with("grey") {
            true => [[88; 3], [134; 3], [58; 3], [120; 3]],
            false => [[200, 40, 40], [40, 200, 40], [40, 40, 200], [120; 3]],
        };
        let corners = [(2, 4), (2, 27), (13, 4), (13, 27)].map(|(y, x)| &image[3 * (32 * y + x)..][..3]).concat();
        assert!(corners.iter().zip(wanted.as_flattened()).all(|(a, b)| a.abs_diff(*b) <= 6), "{name}: {corners:?}");
    }
}

#[test]
fn resizing_is_pillows_and_the_same_for_training_and_prediction() {
    let [ours, pillows] =
        ["noise.png", "noise-8x8.png"].map(|name| pixels(&predicted(fixture(name), &[3, 8, 8]).unwrap()));
    assert!(ours.iter().zip(&pillows).all(|(a, b)| a.abs_diff(*b) <= 1));
    let folder = Folder::with(&["b/b.png"]);
    write(&folder.0, "a/no ending", fs::read(fixture("noise.png")).unwrap());
    let data = Loader::new([3, 8, 8]).cache_dir(folder.1.path()).open(&folder.0).unwrap();
    assert_eq!(bytes(train_split(&data).inputs(), 1), ours);
}

#[test]
fn clutter_is_not_data() {
    let folder = Folder::with(&[
        "cat/a.png",
        "dog/b.png",
        ".DS_Store",
        ".ipynb_checkpoints/c.png",
        "cat/._a.png",
        "__MACOSX/d.png",
    ]);
    write(&folder.0, "cat/notes.txt", "BMW owners prefer cats");
    let data = folder.open().unwrap();
    assert_eq!((data.classes(), data.test_len()), (&["cat".to_owned(), "dog".into()][..], 0));
    assert_eq!((pixels(train_split(&data)), labels(train_split(&data))), (vec![0, 1], vec![0, 1]));
    assert!(data.notes()[0].contains("notes.txt"));
}

#[test]
fn splits_are_found_or_made() {
    for test in ["val", "test", "Validation"] {
        let data = Folder::with(&["train/a/x.png", "train/b/deep/x.png", &format!("{test}/b/x.png")]).open().unwrap();
        assert_eq!((data.train_len(), labels(test_split(&data).unwrap())), (2, vec![1]));
    }
    for [train, test] in [["seg_train", "seg_test"], ["Training Set", "test_set"], ["train2017", "val2017"]] {
        let files = [format!("{train}/a/x.png"), format!("{train}/b/x.png"), format!("{test}/b/x.png")];
        let data = Folder::with(&files).open().unwrap();
        assert_eq!((data.classes().concat(), data.train_len(), data.test_len()), ("ab".into(), 2, 1), "{train}");
    }
    for files in [["train station/in/x.png", "airport/in/x.png"], ["train/x.png", "test_tube/x.png"]] {
        let data = Folder::with(&files).open().unwrap();
        assert_eq!((data.classes().len(), data.train_len()), (2, 2));
        assert_eq!(data.notes()[0].contains("the classes are the folders right under"), files[0].contains("/in/"));
    }
    assert_eq!(Folder::with(&["car/x.png", "train/x.png"]).open().unwrap().classes(), ["car", "train"]);
    refused(Folder::with(&["train/a/x.png", "train/b/x.png", "val/c/x.png"]).open(), &["val", "'c'"]);
    refused(Folder::with(&["train/x.png", "test/x.png"]).open(), &["subfolder for each class"]);
    refused(Folder::with(&["all/x.png", "all/y.png"]).open(), &["only class is 'all'"]);

    let folder = Folder::with(&Vec::from_iter((0..30).map(|n| format!("{}/{n}.png", n % 2))));
    let [a, b] = [1, 2].map(|seed| folder.loader().seed(seed).open(&folder.0).unwrap());
    assert_eq!(labels(test_split(&a).unwrap()), [0, 0, 0, 1, 1, 1]);
    assert!(pixels(train_split(&a)).iter().map(|level| u32::from(level % 2)).eq(labels(train_split(&a))));
    assert!(fingerprint(&a) != fingerprint(&b) && a.notes().iter().any(|note| note.contains("seed 1: 6 of 30")));
}

#[test]
fn damaged_files_are_all_listed_and_skipped_only_on_request() {
    let (folder, jpeg) = (Folder::with(&["a/good.png", "b/good.png"]), fs::read(fixture("forms/colour.jpg")).unwrap());
    let sized = |side: u16| {
        let (mut file, at) = (jpeg.clone(), jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap());
        file[at + 5..at + 9].copy_from_slice(&side.to_be_bytes().repeat(2));
        file
    };
    write(&folder.0, "a/cut.jpg", &jpeg[..jpeg.len() - 20]);
    write(&folder.0, "a/cut.png", &dot(0)[..45]);
    write(&folder.0, "a/empty.png", "");
    write(&folder.0, "b/hollow.jpg", sized(9000));
    write(&folder.0, "b/huge.jpg", sized(60_000));
    write(&folder.0, "b/page.jpg", "<html>");
    let parts = ["6 of 8", "cut.jpg", "cut.png", "empty.png", "hollow.jpg", "over the limit", "page.jpg"];
    refused(folder.open(), &parts);
    let data = folder.loader().skip_damaged(true).open(&folder.0).unwrap();
    assert_eq!((pixels(train_split(&data)), labels(train_split(&data))), (vec![0, 1], vec![0, 1]));
    assert!(parts.iter().all(|part| data.notes().concat().contains(part)));
}

#[test]
#[cfg(target_os = "linux")]
fn odd_names_and_link_loops_do_no_harm() {
    use std::os::unix::{ffi::OsStrExt, fs::symlink};
    let folder = Folder::with(&[&b"\xfe/a\n<b>.png"[..], b"\xff/\xff.png"].map(std::ffi::OsStr::from_bytes));
    let class = folder.0.path().join(std::ffi::OsStr::from_bytes(b"\xfe"));
    for (name, target) in [("up", ".."), ("here", "."), ("itself", "itself"), ("../top", ".")] {
        symlink(target, class.join(name)).unwrap();
    }
    let data = folder.open().unwrap();
    assert_eq!((data.classes().concat(), data.train_len()), (r"\xfe\xff".into(), 2));
    symlink("nowhere", class.join("gone.png")).unwrap();
    refused(folder.open(), &["gone.png"]);
}

#[test]
fn the_cache_redoes_only_what_changed() {
    let folder = Folder::with(&["a/0.png", "a/1.png", "b/2.png", "b/3.png"]);
    assert_eq!(folder.open_counting(), (vec![0, 1, 2, 3], 4));
    assert_eq!(folder.open_counting(), (vec![0, 1, 2, 3], 0));
    let before = folder.open().unwrap();
    fs::rename(write(&folder.0, "new", dot(9)), folder.0.path().join("a/1.png")).unwrap();
    assert_eq!(folder.open_counting(), (vec![0, 9, 2, 3], 1));
    assert_ne!(fingerprint(&before), fingerprint(&folder.open().unwrap()));
    write(&folder.0, "b/4.png", dot(4));
    fs::remove_file(folder.0.path().join("a/0.png")).unwrap();
    assert_eq!(folder.open_counting(), (vec![9, 2, 3, 4], 1));
    for name in ["b/2.png", "b/3.png"] {
        fs::remove_file(folder.0.path().join(name)).unwrap();
    }
    assert_eq!(folder.open_counting(), (vec![9, 4], 2));
    assert_eq!(fs::read(folder.cache_file("pixels")).unwrap().len(), 2, "stale slots are given back");
    assert_eq!(pixels(train_split(&before)), [0, 1, 2, 3], "a run under way keeps its data");
}

#[test]
fn no_state_of_the_cache_gives_wrong_pixels() {
    let folder = Folder::with(&["a/0.png", "a/1.png", "b/2.png", "b/3.png"]);
    let runs: Vec<_> = (0..8).into_par_iter().map(|_| folder.open_counting()).collect();
    assert!(runs.iter().all(|(pixels, _)| *pixels == [0, 1, 2, 3]));
    assert_eq!(runs.iter().map(|(_, decoded)| decoded).sum::<u64>(), 4);
    for (ending, len, redone) in [("index", 30, 2), ("pixels", 3, 1)] {
        fs::File::options().write(true).open(folder.cache_file(ending)).unwrap().set_len(len).unwrap();
        assert_eq!(folder.open_counting(), (vec![0, 1, 2, 3], redone));
    }
    fs::write(folder.cache_file("pixels"), [7; 4]).unwrap();
    assert_eq!(folder.open_counting().0, [0, 1, 2, 3]);

    let data = folder.loader().cache_dir(write(&folder.1, "a file", "")).open(&folder.0).unwrap();
    assert!(data.notes()[0].contains("TARE_CACHE_DIR"));
    assert_eq!(
        (pixels(train_split(&data)), fingerprint(&data)),
        (vec![0, 1, 2, 3], fingerprint(&folder.open().unwrap()))
    );
}

#[test]
fn a_lazy_folder_decodes_nothing_until_it_is_read() {
    let folder = Folder::with(&["a/0.png"]);
    write(&folder.0, "b/bad.png", "");
    let data = folder.loader().lazy(true).open(&folder.0).unwrap();
    assert_eq!((data.train_len(), fs::read_dir(&folder.1).unwrap().count()), (2, 0));
    refused(train_split(&data).inputs().fill(&[1], &mut [0]), &["bad.png"]);
}

#[test]
fn prediction_keeps_the_order_of_mixed_inputs() {
    let folder = Folder::with(&["z.png", "in/a.png", "in/deep/b.png"]);
    write(&folder.0, "a.csv", "7\n8\n");
    write(&folder.0, "idx/t10k-images-idx3-ubyte", idx_file(&[1, 1, 1], &[9]));
    let paths = ["z.png", "in", "a.csv", "idx", "z.png"].map(|name| folder.0.path().join(name));
    let inputs = folder.loader().inputs(&paths).unwrap();
    let splits = input_splits(&inputs);
    assert_eq!(splits.iter().map(pixels).collect::<Vec<_>>(), [&[0, 1, 2][..], &[7, 8], &[9], &[0]]);
    assert_eq!(Path::new(&splits[0].name(2)), folder.0.path().join("in/deep/b.png"));
    refused(predicted(folder.1.path(), &[1]), &["no images"]);
    refused(predicted(folder.1.path().join("absent"), &[1]), &["absent"]);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_file_cut_short_is_refused_or_whole(form: prop::sample::Index, keep: prop::sample::Index) {
        let mut forms: Vec<_> = fs::read_dir(fixture("forms")).unwrap().map(|entry| entry.unwrap().path()).collect();
        forms.sort();
        let (form, folder) = (form.get(&forms), tempdir().unwrap());
        let file = fs::read(form).unwrap();
        if let Ok(split) = predicted(write(&folder, "a.png", &file[..keep.index(file.len())]), &[3, 4, 8]) {
            prop_assert_eq!(pixels(&split), pixels(&predicted(form, &[3, 4, 8]).unwrap()), "{:?}", form);
        }
    }
}
