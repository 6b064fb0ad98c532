//! `--distributed`.

use clap::Args;
use tare::{Device, Ranks, Result};
use tare_core::ranks;

use super::options::Hardware;
use super::output::note;
use super::recipe::{Recipe, flag};

#[derive(Args, Clone, Copy)]
pub struct Together {
    /// Share each batch among the processes that mpirun or srun has started, one for each device
    #[arg(long)]
    distributed: bool,
}

impl Together {
    pub fn join(self) -> Result<Ranks> {
        let ranks = if self.distributed { Ranks::join()? } else { Ranks::default() };
        if self.distributed && ranks.count() == 1 {
            note("This is the only rank. For more, start tare under mpirun or srun");
        }
        Ok(ranks)
    }
}

impl Hardware {
    /// This rank's device, which is not opened yet.
    pub fn choose_among(&self, ranks: &Ranks) -> Result<Device> {
        let named = self.choose()?;
        if ranks.count() == 1 || !named.is_cuda() && self.threads.is_some() {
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
    let mut options = recipe.clone().canonical().by_name();
    options.insert("resume".into(), resumes.into());
    options.retain(|name, _| !["data", "test_data", "init", "model"].contains(&name.as_str()));
    let flags: Vec<_> = options.keys().map(|name| flag(name)).collect();
    let values = options.values().map(|value| if value.is_null() { "not given".into() } else { value.to_string() });
    let facts = flags.iter().zip(values).map(|(flag, value)| (flag.as_str(), value.replace('"', "")));
    ranks::agree(ranks, &facts.collect::<Vec<_>>())
}
