//! Fetching MNIST. Nothing else in tare touches the network.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;
use tare_core::{Error, Result, ensure, error};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use super::array::{self, Array};
use super::{damaged, idx, inflated};
use crate::data::{Dataset, Loader, Reader};
use crate::files::write_atomically;

const MIRRORS: [&str; 2] =
    ["https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"];

/// Each file's name and the SHA-256 of its contents. Mirrors compress differently, so that is taken after inflating.
type Files<'a> = [(&'a str, &'a str)];
const MNIST: &Files = &[
    ("train-images-idx3-ubyte.gz", "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db"),
    ("train-labels-idx1-ubyte.gz", "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5"),
    ("t10k-images-idx3-ubyte.gz", "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7"),
    ("t10k-labels-idx1-ubyte.gz", "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2"),
];

/// More than any of the files holds, inflated or not.
const MAX_BYTES: u64 = 64 << 20;
/// How often each mirror is asked for a file.
const ROUNDS: u32 = 5;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(15));

fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The array in a `file` that is kept at `path`.
fn verify(path: &Path, file: &[u8], checksum: &str) -> Result<Array> {
    let mut contents = Vec::new();
    inflated(file).take(MAX_BYTES).read_to_end(&mut contents).map_err(damaged)?;
    ensure!(sha256(&contents) == checksum, Data, "what it sent does not have the right checksum");
    idx::parse(path.display().to_string(), &contents)
}

/// The certificates that the system or the user trusts, which on a firm's network include its own. Without any,
/// Mozilla's.
fn system_roots() -> RootCerts {
    const BUNDLES: [&str; 4] = [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem",
        "/etc/ssl/cert.pem",
    ];
    let folders = std::env::var_os("SSL_CERT_DIR").unwrap_or_default();
    let listed = std::env::split_paths(&folders).flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let mut roots = Vec::new();
    for file in listed.chain(named).chain(BUNDLES.map(PathBuf::from)).filter(|path| path.is_file()).flat_map(fs::read) {
        let items = parse_pem(&file).map_while(Result::ok);
        roots.extend(items.filter_map(|item| if let PemItem::Certificate(root) = item { Some(root) } else { None }));
    }
    if roots.is_empty() { RootCerts::WebPki } else { roots.into() }
}

fn get(url: &str, name: &str, roots: RootCerts, loader: &Loader) -> Result<Vec<u8>, ureq::Error> {
    #[allow(deprecated, reason = "the other provider is a long C build, and the files are public and checksummed")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider).build())
        .timeout_resolve(PATIENCE)
        .timeout_connect(PATIENCE)
        .timeout_per_read(PATIENCE);
    let uri: ureq::http::Uri = url.parse().map_err(|_| ureq::Error::BadUri(url.into()))?;
    if matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        // A proxy's idea of this machine is itself.
        config = config.proxy(None);
    }
    let body = config.build().new_agent().get(uri).call()?.into_body();
    let total = body.content_length().unwrap_or(0);
    let task = format!("downloading {name}");
    let mut body = body.into_with_config().limit(MAX_BYTES).reader();
    let mut file = Vec::new();
    while body.by_ref().take(1 << 16).read_to_end(&mut file)? > 0 {
        loader.report(&task, file.len() as u64, total, true);
    }
    Ok(file)
}

fn fetch(folder: &Path, (name, checksum): (&str, &str), mirrors: &[String], loader: &Loader) -> Result<Array> {
    let unwritable = |cause| error!(Io, "{cause}; set TARE_CACHE_DIR to a folder that can be written");
    fs::create_dir_all(folder).map_err(|cause| unwritable(Error::io(folder, cause)))?;
    let path = folder.join(name);
    let save = |file: &[u8]| write_atomically(&path, |out| out.write_all(file)).map_err(unwritable);
    let mut failures = Vec::new();
    for round in 0..ROUNDS {
        std::thread::sleep(Duration::from_millis(50) * round * round);
        failures.clear();
        // The system's may be out of date.
        let roots = if round == 1 { RootCerts::WebPki } else { system_roots() };
        for mirror in mirrors {
            let url = format!("{}/{name}", mirror.trim_end_matches('/'));
            let file = get(&url, name, roots.clone(), loader).map_err(|cause| error!(Io, "{cause}"));
            match file.and_then(|file| Ok((verify(&path, &file, checksum)?, file))) {
                Ok((array, file)) => return save(&file).map(|()| array),
                Err(cause) => failures.push(format!("\n  {url}: {cause}")),
            }
        }
    }
    let remedy =
        format!("name another mirror (--mirror or TARE_MNIST_MIRROR), or put the file in {}", folder.display());
    Err(error!(Io, "{name} could not be downloaded in {ROUNDS} tries; {remedy}:{}", failures.concat()))
}

fn download(files: &Files, mirrors: &[String], reader: &mut Reader) -> Result<Dataset> {
    let folder = reader.cache().join("mnist");
    let cached = |path: PathBuf, checksum| verify(&path, &fs::read(&path).ok()?, checksum).ok();
    let cached: Vec<_> = files.par_iter().map(|&(name, checksum)| cached(folder.join(name), checksum)).collect();
    let mut arrays = Vec::new();
    for (&file, cached) in files.iter().zip(cached) {
        arrays.push(Ok(cached.map_or_else(|| fetch(&folder, file, mirrors, reader), Ok)?));
    }
    reader.notes.push(format!("MNIST is kept in {}", folder.display()));
    array::dataset(arrays, reader)
}

/// Mirrors that the user names replace the public ones.
pub fn mnist(reader: &mut Reader) -> Result<Dataset> {
    let variable = std::env::var("TARE_MNIST_MIRROR").unwrap_or_default();
    let listed = variable.split([',', ' ']).filter(|url| !url.is_empty()).map(String::from).collect();
    let mirrors = [reader.mirrors.clone(), listed].into_iter().find(|mirrors| !mirrors.is_empty());
    let mirrors = mirrors.unwrap_or(MIRRORS.map(String::from).into());
    for url in &mirrors {
        let is_web = url.starts_with("http://") || url.starts_with("https://");
        ensure!(is_web, Invalid, "the mirror '{url}' must start with http:// or https://");
    }
    download(MNIST, &mirrors, reader)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::thread::{self, JoinHandle};

    use super::*;

    const IMAGES: &[u8] = &[0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 1, 10, 20];
    const LABELS: &[u8] = &[0, 0, 8, 1, 0, 0, 0, 2, 1, 0];

    fn answer(status: u32, length: usize, body: &[u8]) -> Vec<u8> {
        [format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n").as_bytes(), body]
            .concat()
    }

    fn gzipped(contents: &[u8]) -> Vec<u8> {
        let mut file = Vec::new();
        flate2::read::GzEncoder::new(contents, flate2::Compression::fast()).read_to_end(&mut file).unwrap();
        file
    }

    fn whole(contents: &[u8]) -> Vec<u8> {
        answer(200, gzipped(contents).len(), &gzipped(contents))
    }

    /// A loopback server that gives each answer once, and returns the paths that it was asked for.
    fn serve(answers: Vec<Vec<u8>>) -> (String, JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/m", listener.local_addr().unwrap());
        let reply = move |answer: Vec<u8>| {
            let (mut stream, _) = listener.accept().unwrap();
            let request: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
            stream.write_all(&answer).unwrap();
            request[0].split(' ').nth(1).unwrap().to_owned()
        };
        (url, thread::spawn(|| answers.into_iter().map(reply).collect()))
    }

    fn download_into(cache: &Path, mirrors: &[String], loader: Loader) -> Result<Dataset> {
        download(
            &[("x.gz", &sha256(IMAGES)), ("y.gz", &sha256(LABELS))],
            mirrors,
            &mut loader.cache_dir(cache).reader(),
        )
    }

    fn kept(cache: &Path) -> Vec<Vec<u8>> {
        let mut files: Vec<_> = fs::read_dir(cache.join("mnist")).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files.iter().map(|path| fs::read(path).unwrap()).collect()
    }

    #[test]
    fn only_the_whole_file_is_kept_and_it_is_fetched_once() {
        let cache = tempfile::tempdir().unwrap();
        let file = gzipped(IMAGES);
        let half = answer(200, file.len(), &file[..file.len() / 2]);
        let (url, server) =
            serve(vec![answer(403, 0, b""), answer(200, 6, b"<html>"), half, whole(IMAGES), whole(LABELS)]);
        let finished = Arc::new(AtomicU64::new(0));
        let seen = finished.clone();
        let loader = Loader::new([1]).on_progress(move |progress| seen.store(progress.done, Ordering::Relaxed));
        assert_eq!(download_into(cache.path(), &[url], loader).unwrap().train_len(), 2);
        assert_eq!(server.join().unwrap(), ["/m/x.gz", "/m/x.gz", "/m/x.gz", "/m/x.gz", "/m/y.gz"]);
        assert_eq!(kept(cache.path()), [file, gzipped(LABELS)]);
        assert_eq!(finished.load(Ordering::Relaxed), gzipped(LABELS).len() as u64);
        assert_eq!(download_into(cache.path(), &[], Loader::new([1])).unwrap().train_len(), 2);
    }

    #[test]
    fn a_spoiled_cache_is_mended_from_the_next_mirror() {
        let cache = tempfile::tempdir().unwrap();
        fs::create_dir(cache.path().join("mnist")).unwrap();
        fs::write(cache.path().join("mnist/x.gz"), gzipped(IMAGES)).unwrap();
        fs::write(cache.path().join("mnist/y.gz"), gzipped(&[0, 0, 8, 1, 0, 0, 0, 2, 1, 1])).unwrap();
        let [(bad, _), (good, server)] = [answer(404, 0, b""), whole(LABELS)].map(|answer| serve(vec![answer]));
        download_into(cache.path(), &[bad, good + "/"], Loader::new([1])).unwrap();
        assert_eq!(server.join().unwrap(), ["/m/y.gz"]);
        assert_eq!(kept(cache.path())[1], gzipped(LABELS));
    }

    #[test]
    fn a_mirror_with_other_files_leaves_nothing_and_is_named() {
        let cache = tempfile::tempdir().unwrap();
        let (url, _) = serve(vec![whole(LABELS); ROUNDS as usize]);
        let error = Loader::new([1]).cache_dir(cache.path()).mirror(&url).download_mnist().unwrap_err().to_string();
        assert!(error.contains(&format!("{url}/train-images-idx3-ubyte.gz")) && error.contains("checksum"), "{error}");
        assert!(kept(cache.path()).is_empty());
    }
}
