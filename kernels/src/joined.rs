//! Neighbouring kernels that run as one, so that what lies between them need not be stored or read again.

use std::sync::Arc;

use crate::{Kernel, Processor, Target, cuda};

/// A kernel, with work that it does as it loads and as it stores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Joined {
    pub(crate) main: Kernel,
    /// One of its inputs, and the kernel whose only output that is.
    pub(crate) feed: Option<(usize, Kernel)>,
    /// Whether it also gives the [`Kernel::Moments`] of its first output.
    pub(crate) moments: bool,
}

impl Joined {
    pub(crate) fn feed_inputs(&self) -> usize {
        match &self.feed {
            Some((_, Kernel::Expression(expression))) => expression.formula.inputs,
            Some(_) => 2,
            None => 0,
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
        let joins = target.processor == Processor::Cuda && target.fast && cuda::takes_feed(self, input, feed, target);
        let feed = Some((input, feed.clone()));
        joins.then(|| Self::Joined(Arc::new(Joined { main: self.clone(), feed, moments: false })))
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
        joins.then(|| Self::Joined(Arc::new(Joined { main: self.main().clone(), feed, moments: true })))
    }
}
