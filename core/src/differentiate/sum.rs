//! The sum of the gradients that reach one value.

use std::collections::BTreeMap;

use super::Builder;
use crate::Result;
use crate::graph::{Binary, Op};

pub(crate) enum Gradient<V> {
    Whole(V),
    /// Of the places from `start` on along `axis`; the rest get 0.
    Slice {
        axis: usize,
        start: usize,
        part: V,
    },
}

/// Slices wait to be joined, so that cutting a sequence into its positions costs one pass over it, not one for each.
pub(crate) struct Sum<V> {
    whole: Option<V>,
    /// By axis, start and length.
    slices: BTreeMap<[usize; 3], V>,
}

impl<V> Default for Sum<V> {
    fn default() -> Self {
        Self { whole: None, slices: BTreeMap::new() }
    }
}

impl<V: Clone> Sum<V> {
    pub fn add(&mut self, builder: &mut impl Builder<Value = V>, gradient: Gradient<V>) -> Result<()> {
        match gradient {
            Gradient::Whole(term) => self.whole = Some(plus(builder, self.whole.take(), term)?),
            Gradient::Slice { axis, start, part } => {
                let key = [axis, start, builder.shape(&part)[axis]];
                let sum = plus(builder, self.slices.remove(&key), part)?;
                self.slices.insert(key, sum);
            }
        }
        Ok(())
    }

    pub fn total(mut self, builder: &mut impl Builder<Value = V>, shape: &[usize]) -> Result<V> {
        while let Some(&[axis, ..]) = self.slices.keys().next() {
            let joined = self.join_some(builder, axis, shape)?;
            self.add(builder, Gradient::Whole(joined))?;
        }
        self.whole.map_or_else(|| builder.zeros(shape), Ok)
    }

    /// Takes slices along `axis` that do not overlap, and joins them, with zeros in the gaps.
    fn join_some(&mut self, builder: &mut impl Builder<Value = V>, axis: usize, shape: &[usize]) -> Result<V> {
        let mut parts = Vec::new();
        let mut end = 0;
        while end < shape[axis] {
            let next = self.slices.range([axis, end, 0]..[axis + 1, 0, 0]).next().map(|(key, _)| *key);
            let key @ [_, start, len] = next.unwrap_or([axis, shape[axis], 0]);
            if start > end {
                let mut gap = shape.to_vec();
                gap[axis] = start - end;
                parts.push(builder.zeros(&gap)?);
            }
            parts.extend(self.slices.remove(&key));
            end = start + len;
        }
        builder.one(Op::Cat(axis), &parts.iter().collect::<Vec<_>>(), shape)
    }
}

fn plus<V: Clone>(builder: &mut impl Builder<Value = V>, earlier: Option<V>, term: V) -> Result<V> {
    match earlier {
        Some(earlier) => builder.binary(Binary::Add, &earlier, &term),
        None => Ok(term),
    }
}
