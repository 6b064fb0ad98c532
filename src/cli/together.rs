//! `--distributed`.

use clap::Args;
use serde_json::json;
use tare::{Device, Ranks, Result};
use tare_core::ranks;

use super::options::Hardware;
use super::output::note;
use super::recipe::Recipe;

#[derive(Args, Clone, Copy)]
pub struct Together {
    /// Share each batch among the processes that mpirun or srun has started, one for each device
    #[arg(long)]
    distributed: bool,
}

impl Together {
    /// This process's device, which is not opened yet.
    pub fn device(self, hardware: &Hardware, ranks: &Ranks) -> Result<Device> {
        let named = hardware.choose()?;
        if self.distributed && ranks.count() == 1 {
            note("This is the only rank. For more, start tare under mpirun or srun");
        }
        if ranks.count() == 1 || !named.is_cuda() && hardware.threads.is_some() {
            return Ok(named);
        }
        if named.is_cuda() && named != Device::cuda(0) {
            note(format!("Each rank takes the GPU of its place on its host, not {named}; see CUDA_VISIBLE_DEVICES"));
        }
        ranks.own(named)
    }
}

/// Refuses ranks that were given different options. The trainer compares what is in the files, which may lie anywhere.
pub fn agree_on_options(ranks: &Ranks, recipe: &Recipe, resumes: bool) -> Result<()> {
    let mut options = json!(recipe.clone().canonical());
    options["resume"] = resumes.into();
    let options = options.as_object().into_iter().flatten();
    let compared = options.filter(|(name, _)| !["data", "test_data", "init", "model"].contains(&name.as_str()));
    let as_flag = |(name, value): (&String, &serde_json::Value)| {
        let value = if value.is_null() { "not given".into() } else { value.to_string().replace('"', "") };
        (format!("--{}", name.replace('_', "-")), value)
    };
    let flags: Vec<_> = compared.map(as_flag).collect();
    ranks::agree(ranks, &flags.iter().map(|(flag, value)| (flag.as_str(), value.clone())).collect::<Vec<_>>())
}
