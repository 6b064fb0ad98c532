//! What a kernel is run on.

use super::Card;
use super::expression::Feed;
use crate::{Pass, Target};

#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub target: &'a Target,
    pub card: &'a Card,
    pub arguments: &'a [u64],
    pub scratch: u64,
    pub feed: Option<&'a Feed>,
    /// Whether to leave the spreads of the output in the scratch: see
    /// [`Path::moment_parts`](super::path::Path::moment_parts).
    pub moments: bool,
}

/// The arguments of a convolution or a linear layer. Each is the address of the value or of its gradient, whichever the
/// pass has, or else 0.
pub(super) struct Layer {
    pub x: u64,
    pub weight: u64,
    pub bias: u64,
    pub y: u64,
    pub mask: u64,
    pub packed: u64,
}

impl Operands<'_> {
    pub fn has_tensor_cores(&self) -> bool {
        self.target.uses_tensor_cores() && self.card.capability >= 80
    }

    pub fn layer(&self, pass: Pass) -> Layer {
        let absent = Layer { x: 0, weight: 0, bias: 0, y: 0, mask: 0, packed: 0 };
        match (pass, self.arguments) {
            (Pass::Forward, &[x, weight, bias, y]) => Layer { x, weight, bias, y, ..absent },
            (Pass::Forward, &[x, weight, bias, packed, y, mask]) => Layer { x, weight, bias, y, mask, packed },
            (Pass::InputGradient, &[y, mask, weight, x]) => Layer { x, weight, y, mask, ..absent },
            (Pass::InputGradient, &[y, mask, weight, packed, x]) => Layer { x, weight, y, mask, packed, ..absent },
            (Pass::WeightGradient, &[y, mask, x, weight, bias]) => Layer { x, weight, bias, y, mask, ..absent },
            _ => unreachable!("a kernel is given the arguments that it lists"),
        }
    }
}
