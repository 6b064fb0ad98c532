//! Where a tensor's elements lie in its storage.

use tare_kernels::MAX_RANK;

use crate::{Result, ensure, error};

/// Far more than any machine holds, and little enough that sums of sizes cannot overflow.
pub(crate) const MAX_ELEMENTS: usize = 1 << 46;

/// The order in memory of the axes of `[N, C, H, W]` inside convolutions and pooling.
pub(crate) const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// A shape, with strides and an offset in elements. The default is that of a single number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

/// The number of elements of a shape that a tensor can have.
pub(crate) fn checked_len(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, Shape, "the shape {shape:?} has more than {MAX_RANK} axes");
    ensure!(!shape.contains(&0), Shape, "the shape {shape:?} has an axis of length 0");
    let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size)).filter(|&len| len <= MAX_ELEMENTS);
    len.ok_or_else(|| error!(Shape, "the shape {shape:?} is too large: a tensor holds at most 2^46 elements"))
}

/// The shape that two shapes broadcast to.
pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |axis| shape[axis]);
    let sizes = (0..rank).map(|axis| (size(a, axis), size(b, axis)));
    sizes.map(|(a, b)| (a == b || a == 1 || b == 1).then_some(a.max(b))).collect()
}

pub(crate) fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// The order of axes that swaps the last two, and the shape in that order.
pub(crate) fn transposed(shape: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let mut order = row_major(shape.len());
    order.swap(shape.len() - 2, shape.len() - 1);
    let shape = order.iter().map(|&axis| shape[axis]).collect();
    (order, shape)
}

/// The shape with another length on one axis.
pub(crate) fn resized(shape: &[usize], axis: usize, len: usize) -> Vec<usize> {
    [&shape[..axis], &[len], &shape[axis + 1..]].concat()
}

/// The shape with 1 on these axes.
pub(crate) fn folded_shape(shape: &[usize], axes: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect()
}

impl Layout {
    /// A layout without gaps, whose axes lie in `order`, the slowest first.
    pub fn dense(shape: &[usize], order: &[usize]) -> Result<Self> {
        checked_len(shape)?;
        let mut strides = vec![0; shape.len()];
        order.iter().rev().fold(1, |stride, &axis| {
            strides[axis] = stride;
            stride * shape[axis]
        });
        Ok(Self { shape: shape.to_vec(), strides, offset: 0 })
    }

    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        Self::dense(shape, &row_major(shape.len()))
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        1 + self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
    }

    /// Whether some element stands for several.
    pub fn repeats(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(&size, &stride)| size > 1 && stride == 0)
    }

    /// The axes from the slowest in memory to the fastest.
    pub fn order(&self) -> Vec<usize> {
        let mut order = row_major(self.shape.len());
        if !self.repeats() {
            order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        }
        order
    }

    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        let mut axes = order.iter().rev().filter(|&&axis| self.shape[axis] > 1);
        axes.try_fold(1, |stride, &axis| (self.strides[axis] == stride).then_some(stride * self.shape[axis])).is_some()
    }

    /// The given axes, in the given order.
    pub fn select(&self, axes: &[usize]) -> Self {
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset }
    }

    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        let offset = self.offset + start * self.strides[axis];
        Self { shape: resized(&self.shape, axis, len), strides: self.strides.clone(), offset }
    }

    /// The same elements repeated to fill `shape`, to which this layout's shape must broadcast.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = vec![0; shape.len() - self.shape.len()];
        strides.extend(self.shape.iter().zip(&self.strides).map(|(&size, &stride)| if size == 1 { 0 } else { stride }));
        Self { shape: shape.to_vec(), strides, offset: self.offset }
    }

    /// The same elements under a shape of equal length, if strides can say that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let (runs, strides) = coalesce(&self.shape, &[&self.strides], &row_major(self.shape.len()));
        let mut runs = runs.into_iter().zip(strides[0].clone()).rev();
        let mut reshaped = vec![0; shape.len()];
        let (mut left, mut stride) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            if left == 1 && size > 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            reshaped[axis] = stride;
            (left, stride) = (left / size, stride * size);
        }
        Some(Self { shape: shape.to_vec(), strides: reshaped, offset: self.offset })
    }
}

/// The fewest axes, and at least one, that walk all the operands in `order`: the shape, and each operand's strides.
pub(crate) fn coalesce(shape: &[usize], operands: &[&[usize]], order: &[usize]) -> (Vec<usize>, Vec<Vec<usize>>) {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for &axis in order.iter().filter(|&&axis| shape[axis] > 1) {
        match runs.last_mut() {
            Some((len, last)) if operands.iter().all(|strides| strides[*last] == strides[axis] * shape[axis]) => {
                (*len, *last) = (*len * shape[axis], axis);
            }
            _ => runs.push((shape[axis], axis)),
        }
    }
    if runs.is_empty() {
        return (vec![1], vec![vec![1]; operands.len()]);
    }
    let strides = operands.iter().map(|strides| runs.iter().map(|&(_, axis)| strides[axis]).collect());
    (runs.iter().map(|&(len, _)| len).collect(), strides.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reshape_is_a_view_only_where_strides_allow() {
        let images = Layout::dense(&[2, 3, 4, 5], &CHANNELS_LAST).unwrap();
        assert_eq!(images.reshape(&[2, 3, 20]).unwrap().strides, [60, 1, 3]);
        assert_eq!(images.reshape(&[2, 60]), None);
        assert_eq!(Layout::contiguous(&[6, 4]).unwrap().reshape(&[4, 1, 6]).unwrap().strides, [6, 6, 1]);
    }

    #[test]
    fn absurd_shapes_are_errors() {
        for shape in [&[usize::MAX, 2][..], &[1 << 30, 1 << 30], &[3, 0], &[1; 9]] {
            assert!(Layout::contiguous(shape).is_err(), "{shape:?}");
        }
    }
}
