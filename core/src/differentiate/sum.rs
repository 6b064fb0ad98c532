//! The sum of the gradients that reach one value.

use std::collections::BTreeMap;

use super::Builder;
use crate::graph::{Binary, Function, Op};
use crate::layout::resized;
use crate::{Real, Result};

/// An axis, and a start and a length along it.
type Slice = [usize; 3];

pub(crate) struct Gradient<V> {
    pub value: V,
    /// The places that it is for, unless that is all. The rest get 0.
    pub slice: Option<Slice>,
}

impl<V> Gradient<V> {
    pub fn whole(value: V) -> Self {
        Self { value, slice: None }
    }
}

/// Slices wait to be joined, so that cutting a sequence into its positions costs one pass over it, not one for each.
pub(crate) struct Sum<V>(BTreeMap<Option<Slice>, V>);

impl<V> Default for Sum<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<V: Clone> Sum<V> {
    /// What the backward pass starts from.
    pub fn ones(builder: &mut impl Builder<V>, shape: &[usize]) -> Result<Self> {
        Ok(Self([(None, builder.map(Function::Fill(Real(1.0)), &[], shape)?)].into()))
    }

    pub fn add(&mut self, builder: &mut impl Builder<V>, Gradient { value, slice }: Gradient<V>) -> Result<()> {
        let sum = match self.0.remove(&slice) {
            Some(earlier) => builder.binary(Binary::Add, &earlier, &value)?,
            None => value,
        };
        self.0.insert(slice, sum);
        Ok(())
    }

    pub fn total(mut self, builder: &mut impl Builder<V>, shape: &[usize]) -> Result<V> {
        while let Some(&[axis, ..]) = self.0.keys().flatten().next() {
            let joined = self.join_some(builder, axis, shape)?;
            self.add(builder, Gradient::whole(joined))?;
        }
        self.0.remove(&None).map_or_else(|| builder.zeros(shape), Ok)
    }

    /// Takes slices along `axis` that do not overlap, and joins them, with zeros in the gaps.
    fn join_some(&mut self, builder: &mut impl Builder<V>, axis: usize, shape: &[usize]) -> Result<V> {
        let mut parts = Vec::new();
        let mut end = 0;
        while end < shape[axis] {
            let next = self.0.range(Some([axis, end, 0])..Some([axis + 1, 0, 0])).find_map(|(slice, _)| *slice);
            let slice @ [_, start, len] = next.unwrap_or([axis, shape[axis], 0]);
            if start > end {
                parts.push(builder.zeros(&resized(shape, axis, start - end))?);
            }
            parts.extend(self.0.remove(&Some(slice)));
            end = start + len;
        }
        builder.one(Op::Cat(axis), &parts.iter().collect::<Vec<_>>(), shape)
    }
}
