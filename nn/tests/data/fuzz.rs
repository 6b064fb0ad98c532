//! Seeded damage to each kind of file that tare parses itself, under a cap on memory.
//!
//! `TARE_FUZZ_SECONDS=120 cargo test -p tare-nn --test data fuzz` goes on for that long with each parser. The file that
//! one failed on is left in `target/tmp/fuzz`.

use std::process::Command;
use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use tare_core::{Device, ErrorKind};
use tare_nn::Model;
use tare_nn::data::{Dataset, test_split, train_split};
use tare_nn::files::Architecture;

use super::model::{idle, predictor};
use super::npz::{npy, zip};
use super::*;

const CAP_KIB: usize = 256 << 10;
const CASES: usize = 400;
const CHILD: &str = "TARE_FUZZ_CHILD";
const NUMBERS: &str = "0 1 2 3 -1 255 256 65535 65537 1000000 16777216 268435456 2147483648 4294967295 4294967296 \
    9223372036854775807 18446744073709551615 0.5 1e38 1e39 1e-46 -0 nan inf";
const WORDS: &str = "\" ' , ; \t \n \r \r\n ( ) [ ] [] { } {} # . é \u{feff} \u{1a} \0 NA null true label id x y True \
    U0 U3 S2 f2 f8 i8 b1 same relu flatten residual linear conv2d batch_norm pixels bytes levels";

struct Mutator(Xoshiro256PlusPlus);

impl Mutator {
    fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end.max(1))
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    fn token(&mut self, list: &'static str) -> &'static str {
        self.pick::<&str>(&Vec::from_iter(list.split(' ')))
    }

    /// The first run of bytes that pass `test`, from a random place on.
    fn run(&mut self, file: &[u8], test: impl Fn(&u8) -> bool) -> std::ops::Range<usize> {
        let from = self.below(file.len());
        let within = from + file[from..].iter().take_while(|byte| !test(byte)).count();
        let before = file[..within].iter().rev().take_while(|byte| test(byte)).count();
        within - before..within + file[within..].iter().take_while(|byte| test(byte)).count()
    }

    /// An odd shape, and as many elements of `size` bytes as it takes. Damage would seldom keep the two in step.
    fn array(&mut self, samples: usize, size: usize) -> (Vec<usize>, Vec<u8>) {
        let axes = self.below(5);
        let shape = Vec::from_iter([samples].into_iter().chain((0..axes).map(|_| *self.pick(&[1, 1, 2, 3, 5, 6]))));
        let bytes = *self.pick(&[&[0, 0, 1][..], &[0, 63, 97], &[0, 1, 127, 128, 255]]);
        let body = (0..size * shape.iter().product::<usize>()).map(|_| *self.pick(bytes)).collect();
        (shape, body)
    }

    /// Some changes are blind, and others keep to the syntax of text so as to get past it.
    fn damage(&mut self, file: &[u8]) -> Vec<u8> {
        let mut file = file.to_vec();
        for _ in 0..*self.pick(&[1, 1, 1, 2, 3, 6]) {
            // Headers come first.
            let reach = *self.pick(&[file.len(), file.len(), file.len().min(24)]);
            let at = self.below(reach);
            let span = |len: usize| at..file.len().min(at + len);
            let (place, new): (_, Vec<u8>) = match self.below(12) {
                0 => (span(1), vec![self.0.random()]),
                1 => (span(1), vec![self.below(16) as u8]),
                2 => (span(4), self.token(NUMBERS).parse().unwrap_or(u32::MAX).to_be_bytes().into()),
                3 => (span(*self.pick(&[1, 4, 30, file.len()])), Vec::new()),
                4 => (span(0), self.token(WORDS).into()),
                5 => (self.run(&file, |byte| byte.is_ascii_alphanumeric() || *byte == b'_'), self.token(WORDS).into()),
                6..=8 => (self.run(&file, |byte| byte.is_ascii_digit() || *byte == b'.'), self.token(NUMBERS).into()),
                _ => {
                    let separator = *self.pick(b",\n");
                    let item = self.run(&file, |byte| *byte != separator);
                    let item = item.start..file.len().min(item.end + 1);
                    let most = (1 << 16) / file.len().max(1);
                    (item.clone(), file[item].repeat(most.min(*self.pick(&[0, 0, 2, 3, 40]))))
                }
            };
            file.splice(place, new);
        }
        file
    }
}

/// Runs `case` many times, in a process of its own. It may fail, but only with a short message that is not about
/// memory.
fn fuzz(mut case: impl FnMut(&mut Mutator, &Path) -> Result<()>) {
    let test = std::thread::current().name().unwrap().to_owned();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test.replace("::", "/"));
    if std::env::var_os(CHILD).is_none() {
        let mut child = Command::new("sh");
        child.args(["-c", &format!("ulimit -d {CAP_KIB} && exec \"$@\""), "sh"]).arg(std::env::current_exe().unwrap());
        // Each thread's stack counts against the cap.
        child.args([&test, "--exact", "--nocapture"]).env(CHILD, "").env("RAYON_NUM_THREADS", "1");
        let output = child.output().unwrap();
        let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(output.status.success() && out.contains("1 passed"), "see {}\n{out}{errors}", folder.display());
        return print!("{errors}");
    }
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let seconds = std::env::var("TARE_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(seconds);
    let mut mutator = Mutator(Xoshiro256PlusPlus::seed_from_u64(seconds));
    let [mut read, mut refused] = [0; 2];
    while read + refused < CASES || Instant::now() < end {
        match case(&mut mutator, &folder) {
            Ok(()) => read += 1,
            Err(error) => {
                assert!(error.kind() != ErrorKind::OutOfMemory && error.to_string().len() < 1 << 14, "{error}");
                refused += 1;
            }
        }
    }
    eprintln!("{test}: {read} read, {refused} refused");
    assert!(read.min(refused) > CASES / 40, "the damage is too light or too heavy to tell much");
}

fn put(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    fs::write(folder.join(name), contents).unwrap();
    folder.join(name)
}

/// Whatever was accepted must be whole.
fn check(data: Dataset) {
    for split in [Some(train_split(&data)), test_split(&data)].into_iter().flatten() {
        let is_finite = split.inputs().dtype() != tare_core::DType::F32 || floats(split).iter().all(|x| x.is_finite());
        assert!(is_finite && !pixels(split).is_empty());
        assert!(labels(split).iter().all(|&label| (label as usize) < data.classes().len()));
    }
}

/// Reads `path` to predict and to train on, by a loader of any kind.
fn open(mutator: &mut Mutator, path: &Path) -> Result<()> {
    let images = Loader::new([1, 5, 5]);
    let loaders = [images.clone().allow_table(true), images, Loader::new([25]), Loader::for_table()];
    let loader = mutator.pick(&loaders);
    if let Ok(inputs) = loader.inputs(&[path]) {
        assert!(input_splits(&inputs).iter().all(|split| !pixels(split).is_empty()));
    }
    loader.open(path).map(check)
}

fn table() -> String {
    let row = |at: usize| {
        let age = if at == 3 { "NA".into() } else { format!("{}.5", 20 + at * 7 % 11) };
        format!("{at},{age},{},{},{}\n", ["red", "\"gr,een\"", "blue"][at % 3], ["M", "F"][at / 2 % 2], at % 2)
    };
    "id,age,colour,sex,label\n".to_owned() + &String::from_iter((0..14).map(row))
}

fn pixel_rows() -> String {
    let row = |at: usize| format!("{}{}\r\n", at % 3, String::from_iter((0..25).map(|x| format!(",{}", x * at % 256))));
    (0..12).map(row).collect()
}

#[test]
fn csv() {
    let header = String::from_iter((0..25).map(|at| format!(",pixel{at}")));
    let foreign = format!("A title\n\n{}", table().replace(',', ";").replace('.', ","));
    let texts = [table(), foreign, pixel_rows(), format!("label{header}\n{}", pixel_rows())];
    fuzz(|mutator, folder| {
        let text = mutator.pick(&texts).as_bytes();
        let file = match mutator.below(10) {
            0 => mutator.damage(&gzip(text)),
            1 => mutator.damage(&Vec::from_iter([0xff, 0xfe].into_iter().chain(text.iter().flat_map(|&c| [c, 0])))),
            _ => mutator.damage(text),
        };
        open(mutator, &put(folder, "a.csv", file))
    });
}

#[test]
fn npy_and_npz() {
    let inputs = [
        npy("|u1", &[2, 5, 5], false, &[9; 50]),
        npy("<f4", &[2, 25], true, &[60; 200]),
        npy(">i2", &[2, 5, 5, 3], true, &[1; 300]),
    ];
    let labels = [
        npy("<i4", &[2], false, &[1, 0, 0, 0, 0, 0, 0, 0]),
        npy("|b1", &[2, 2], false, &[0, 1, 1, 0]),
        npy("<U1", &[2, 1], false, b"a\0\0\0b\0\0\0"),
    ];
    fuzz(|mutator, folder| {
        let [x, y] = [&inputs, &labels].map(|forms| mutator.pick(forms));
        let mut arrays = [("x.npy", x), ("y.npy", y), ("x_test.npy", x), ("y_test.npy", y)]
            .map(|(name, array)| (name, array.clone()));
        let file = match mutator.below(10) {
            array @ 6.. => {
                let types =
                    [("|b1", 1), ("|i1", 1), ("<f2", 2), (">u4", 4), ("<f4", 4), (">f8", 8), ("<i8", 8), ("|S2", 2)];
                let (descr, size) = *mutator.pick(&types);
                let (shape, body) = mutator.array(2, size);
                arrays[array - 6].1 = npy(descr, &shape, mutator.below(2) == 0, &body);
                zip(&arrays[..*mutator.pick(&[2, 4])])
            }
            4 => mutator.damage(&zip(&arrays)),
            5 => mutator.damage(&arrays[0].1),
            // Within the archive, whose checksums are then right.
            array => {
                arrays[array].1 = mutator.damage(&arrays[array].1);
                zip(&arrays)
            }
        };
        open(mutator, &put(folder, "a.npz", file))
    });
}

#[test]
fn idx() {
    let files = [
        ("train-images-idx3-ubyte", idx_file(&[3, 5, 5], &[49; 75])),
        ("train-labels-idx1-ubyte", idx_file(&[3], &[0, 1, 2])),
    ];
    fuzz(|mutator, folder| {
        files.iter().for_each(|(name, file)| _ = put(folder, name, file));
        let (name, file) = mutator.pick(&files);
        match mutator.below(5) {
            4 => {
                let (code, size) = *mutator.pick(&[(8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)]);
                let (shape, body) = mutator.array(3, size);
                let mut file = idx_file(&Vec::from_iter(shape.into_iter().map(|len| len as u32)), &body);
                file[2] = code;
                put(folder, name, file)
            }
            0 => put(folder, name, mutator.damage(&gzip(file))),
            1 => put(folder, name, gzip(&mutator.damage(file))),
            _ => put(folder, name, mutator.damage(file)),
        };
        open(mutator, folder)
    });
}

#[test]
fn cifar() {
    let records = [&[0][..], &[7; 3072], &[2], &[200; 3072]].concat();
    let files =
        [("data_batch_1.bin", records.clone()), ("test_batch.bin", records), ("batches.meta.txt", b"a\nb\n2\n".into())];
    fuzz(|mutator, folder| {
        files.iter().for_each(|(name, file)| _ = put(folder, name, file));
        let (name, file) = mutator.pick(&files);
        put(folder, name, mutator.damage(file));
        open(mutator, folder)
    });
}

#[test]
fn model_files() {
    const MODEL: &str = "input = [2, 8, 8]\nmean = [0.5, 0.4]\nstd = [1, 2]\nlayers = [
        { type = 'conv2d', out_channels = 4, kernel_size = [3, 2], stride = 1, padding = 1, dilation = 1, groups = 2 },
        { type = 'residual', layers = [{ type = 'batch_norm', eps = 0.1 }], shortcut = [{ type = 'layer_norm' }] },
        { type = 'group_norm', num_groups = 2 },
        { type = 'max_pool2d', kernel_size = 2, stride = 2, padding = 1 },
        { type = 'avg_pool2d', kernel_size = 2 },
        { type = 'dropout', p = 0.5 },
        { type = 'flatten' },
        { type = 'linear', out_features = 3 },\n]";
    fuzz(|mutator, folder| {
        let architecture = Architecture::open(put(folder, "a.toml", mutator.damage(MODEL.as_bytes())))?;
        let digits = Dataset::new(tare_nn::data::Values::from(vec![0u8; 25]).with_shape([1, 1, 5, 5]), vec![0u32])?;
        let data = digits.resized(architecture.input_shape())?;
        match idle(&architecture.build()?).plan(&data) {
            // That is a plan's answer for a vast model, and takes no memory to give.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(()),
            planned => planned.map(drop),
        }
    });
}

#[test]
fn metadata() {
    let device = Device::cpu_with_threads(1).unwrap();
    let trained = |folder: &Path, text: String, loader: Loader| {
        let data = loader.hold_out(0.25).open(put(folder, "a.csv", &text)).unwrap();
        let layers = "[{ type = 'flatten' }, { type = 'linear', out_features = 3 }]";
        let architecture: Architecture =
            format!("input = {:?}\nlayers = {layers}", data.input_shape()).parse().unwrap();
        let model = architecture.build().unwrap().standardize(&data).unwrap();
        idle(&model).device(device).fit(&data, 1).unwrap();
        model.with_classes(["a", "b", "c"]).unwrap().save(folder.join("weights")).unwrap();
        (text, fs::read(folder.join("weights")).unwrap())
    };
    let seeds = std::cell::OnceCell::new();
    fuzz(|mutator, folder| {
        let make =
            || [trained(folder, table(), Loader::for_table()), trained(folder, pixel_rows(), Loader::new([1, 5, 5]))];
        let (text, file) = mutator.pick(seeds.get_or_init(make));
        let (length, rest) = file.split_first_chunk().unwrap();
        let (header, tensors) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let mut header: Value = serde_json::from_slice(header).unwrap();
        // With its checksum, a damaged file would never reach the parsers.
        header["__metadata__"].as_object_mut().unwrap().remove("tare.checksum");
        let key = mutator.pick(&["preprocessing", "preprocessing", "preprocessing", "classes", "outputs", "model"]);
        let value = &mut header["__metadata__"][format!("tare.{key}")];
        *value = String::from_utf8_lossy(&mutator.damage(value.as_str().unwrap().as_bytes())).into();
        let header = header.to_string();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), tensors].concat();

        let model = Model::open(put(folder, "weights", file))?;
        let rows = put(folder, "a.csv", text);
        let loader = Loader::for_model(&model)?;
        let continued = Loader::new(model.description().input_shape().unwrap()).continuing(model.description());
        _ = continued.open(&rows).and_then(|data| data.summary(&model).map(|_| check(data)));
        loader.inputs(&[&rows])?;
        predictor(&model).device(device).classify(&loader.open(&rows)?).map(|evaluation| _ = evaluation.by_class())
    });
}
