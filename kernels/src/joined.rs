//! Neighbouring kernels that run as one, so that what lies between them need not be stored or read again.

use std::sync::Arc;

use crate::tail::Tail;
use crate::{Kernel, Pass, Processor, Target, cpu, cuda};

/// A kernel, with work that it does as it loads and as it stores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Joined {
    pub(crate) main: Kernel,
    /// One of its inputs, and the kernel whose only output that is.
    pub(crate) feed: Option<(usize, Kernel)>,
    /// Whether it also gives the [`Kernel::Moments`] of its first output.
    pub(crate) moments: bool,
    /// On the CPU, which joins nothing else: the feed, or without one what follows the first output. Its inputs come
    /// first in both cases.
    pub(crate) tail: Option<Tail>,
}

impl Joined {
    pub(crate) fn feed_inputs(&self) -> usize {
        match &self.feed {
            Some((_, Kernel::Expression(expression))) => expression.formula.inputs,
            Some(_) => 2,
            None => self.tail.as_ref().map_or(0, |tail| tail.channels.formula.inputs),
        }
    }
}

impl Kernel {
    /// The kernel that others are joined to, or else itself.
    pub fn main(&self) -> &Self {
        if let Self::Joined(joined) = self { &joined.main } else { self }
    }

    /// This kernel with its input at `input` worked out by `feed` as it is loaded, if the target gains by that. The
    /// inputs of `feed` must start on 16 bytes, unless they are one number.
    pub fn fed_by(&self, input: usize, feed: &Self, target: &Target) -> Option<Self> {
        let tail = match target.processor {
            _ if !target.fast => return None,
            Processor::Cpu { .. } => Some(cpu::feed_as_tail(self, input, feed)?),
            Processor::Cuda => cuda::takes_feed(self, input, feed, target).then_some(None)?,
        };
        let feed = Some((input, feed.clone()));
        Some(Self::Joined(Arc::new(Joined { main: self.clone(), feed, moments: false, tail })))
    }

    /// This kernel followed by `next` on its first output, if the target gains by that.
    pub fn followed_by(&self, next: &Self, target: &Target) -> Option<Self> {
        let (feed, is_followed) = match self {
            Self::Joined(joined) => (joined.feed.clone(), joined.moments),
            _ => (None, false),
        };
        let Self::Moments(norm) = next else { return None };
        let joins =
            target.processor == Processor::Cuda && !is_followed && cuda::gives_moments(self.main(), norm, target);
        joins.then(|| Self::Joined(Arc::new(Joined { main: self.main().clone(), feed, moments: true, tail: None })))
    }

    /// This layer, whose output is first the input of `next` at this place and then its output, if the target gains by
    /// that.
    pub fn ending_in(&self, next: &Self, input: usize, target: &Target) -> Option<Self> {
        let channels = match self {
            Self::Conv(conv, Pass::Forward) if cpu::takes_tail(conv) => conv.out_channels,
            Self::Linear(linear, Pass::Forward) => linear.outputs,
            _ => return None,
        };
        let (Self::Expression(next), Processor::Cpu { .. }, true) = (next, target.processor, target.fast) else {
            return None;
        };
        let tail = Some(Tail::of(next, input, channels)?);
        Some(Self::Joined(Arc::new(Joined { main: self.clone(), feed: None, moments: false, tail })))
    }
}
