//! `tare doctor`.

use serde_json::json;
use tare::{Bytes, Device, Result};
use tare_core::diagnosis::{self, CardFound, LibraryFound, why_cpu};

use super::Outcome;
use super::output::say;

pub fn run(json: bool) -> Outcome {
    let found = diagnosis::examine();
    let room = diagnosis::free_and_total(Device::cpu())?
        .map(|(free, all)| format!(", {} free of {}", Bytes(free), Bytes(all)));
    let threads = diagnosis::cores().min(1024);
    let processor = format!("{threads} threads, {} kernels", tare_kernels::cpu::simd_name());
    let card = |(number, CardFound { name, capability, total_bytes }): (usize, &CardFound)| {
        format!("cuda:{number} is {name}, capability {}.{}, {}", capability / 10, capability % 10, Bytes(*total_bytes))
    };
    let library = |library: LibraryFound| format!("version {}, {}", library.version, library.path.display());
    let optional = |error: tare::Error| error.context("only for --distributed");
    let homeless = || tare_core::error!(Io, "there is no cache folder; set TARE_CACHE_DIR to one");
    let choice = why_cpu().map_or_else(|| Device::auto().to_string(), |_| "cpu".into());
    let checks: [(&str, Result<String>); 10] = [
        ("tare", Ok(env!("CARGO_PKG_VERSION").into())),
        ("CPU", Ok(processor + &room.unwrap_or_default())),
        ("driver", found.driver.map(|version| format!("supports CUDA {version}"))),
        ("GPU", found.cards.map(|cards| cards.iter().enumerate().map(card).collect::<Vec<_>>().join("; "))),
        ("cuBLAS", found.cublas.map(library)),
        ("NVRTC", found.nvrtc.map(library)),
        ("MPI", found.mpi.map(|mpi| format!("{}, {}", mpi.version, mpi.path.display())).map_err(optional)),
        ("NCCL", found.nccl.map(library).map_err(optional)),
        ("cache", tare_core::cache_dir().map(|folder| folder.display().to_string()).ok_or_else(homeless)),
        ("auto", Ok(format!("--device auto chooses {choice}"))),
    ];
    for (name, check) in checks {
        let found = check.is_ok();
        let detail = check.unwrap_or_else(|error| error.to_string());
        match json {
            true => say(json!({ "name": name, "found": found, "detail": detail })),
            false => say(format!("{name:<7} {:<8} {detail}", if found { "ok" } else { "missing" })),
        }?;
    }
    Ok(())
}
