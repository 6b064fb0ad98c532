//! How the tensors that were computed at once came to be, for `backward`.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::Eager;
use crate::array::Stored;
use crate::differentiate::{Builder, Gradient, Saved, Sum};
use crate::graph::Binary;
use crate::variable::Variable;
use crate::{Device, Result, error, lock};

/// One tensor's place in the history.
pub(crate) struct Tape {
    /// Entries are numbered as they are made, so falling numbers are a valid order for backward.
    number: u64,
    machine: Eager,
    shape: Vec<usize>,
    inputs: Vec<Option<Arc<Tape>>>,
    origin: Origin,
}

pub(crate) enum Origin {
    /// Backward takes what was saved, which frees it.
    Operation(Mutex<Option<Saved<Stored>>>),
    /// A copy from this device.
    Transfer(Device),
    Leaf(Mutex<Option<Stored>>),
    Variable(Arc<Variable>),
}

/// A loop, because dropping a long chain by recursion would overflow the stack.
impl Drop for Tape {
    fn drop(&mut self) {
        let mut inputs = std::mem::take(&mut self.inputs);
        while let Some(input) = inputs.pop() {
            if let Some(mut last_owner) = input.and_then(Arc::into_inner) {
                inputs.append(&mut last_owner.inputs);
            }
        }
    }
}

impl Tape {
    pub fn new(machine: &Eager, shape: &[usize], inputs: Vec<Option<Arc<Self>>>, origin: Origin) -> Arc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { number, machine: machine.clone(), shape: shape.to_vec(), inputs, origin })
    }

    /// What a starting point has gathered.
    pub fn gradient(&self) -> Option<Stored> {
        match &self.origin {
            Origin::Leaf(gradient) => lock(gradient).clone(),
            Origin::Variable(variable) => variable.lock().gradient.clone(),
            Origin::Operation(..) | Origin::Transfer(_) => None,
        }
    }

    /// Adds this single number's gradient to the starting points that it depends on, or just to the variables in
    /// `only`.
    pub fn backward(self: &Arc<Self>, only: Option<&HashSet<u64>>) -> Result<()> {
        let seed = Sum::ones(&mut self.machine.clone(), &self.shape)?;
        let mut pending = BTreeMap::from([(self.number, (self.clone(), seed))]);
        while let Some((_, (entry, sum))) = pending.pop_last() {
            let gradient = sum.total(&mut entry.machine.clone(), &entry.shape)?;
            for (input, gradient) in entry.inputs.iter().zip(entry.pass_back(gradient, only)?) {
                let (Some(input), Some(gradient)) = (input, gradient) else { continue };
                let (_, sum) = pending.entry(input.number).or_insert_with(|| (input.clone(), Sum::default()));
                sum.add(&mut input.machine.clone(), gradient)?;
            }
        }
        Ok(())
    }

    fn pass_back(&self, gradient: Stored, only: Option<&HashSet<u64>>) -> Result<Vec<Option<Gradient<Stored>>>> {
        let mut machine = self.machine.clone();
        let is_wanted = |entry: &Self| match (&entry.origin, only) {
            (Origin::Variable(variable), Some(ids)) => ids.contains(&variable.id),
            (Origin::Leaf(_), Some(_)) => false,
            _ => true,
        };
        match &self.origin {
            Origin::Operation(saved) => {
                let spent = || error!(Invalid, "backward has already run through this value; run forward again");
                let saved = lock(saved).take().ok_or_else(spent)?;
                let wanted: Vec<_> = self.inputs.iter().map(|input| input.as_deref().is_some_and(is_wanted)).collect();
                return saved.pass_back(&mut machine, gradient, &wanted);
            }
            Origin::Transfer(home) => {
                return Ok(vec![Some(Gradient::whole(Eager { device: *home, ..machine }.fetch(&gradient)?))]);
            }
            _ if !is_wanted(self) => {}
            Origin::Leaf(sum) => gather(&mut machine, &mut lock(sum), gradient)?,
            Origin::Variable(variable) => gather(&mut machine, &mut variable.lock().gradient, gradient)?,
        }
        Ok(Vec::new())
    }
}

fn gather(machine: &mut Eager, sum: &mut Option<Stored>, gradient: Stored) -> Result<()> {
    let total = match sum {
        Some(earlier) => {
            let is_here = earlier.device().same_memory(machine.device);
            let earlier = if is_here { earlier.clone() } else { machine.fetch(earlier)? };
            machine.binary(Binary::Add, &earlier, &gradient)?
        }
        None => gradient,
    };
    *sum = Some(machine.plain(&total)?);
    Ok(())
}
