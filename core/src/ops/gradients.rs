//! Asking for gradients.

use std::collections::HashSet;
use std::sync::Mutex;

use crate::eager::{Eager, Origin, Tape};
use crate::graph::Op;
use crate::tensor::Body;
use crate::{Param, Result, Tensor, ensure, error, param, record};

impl Tensor {
    /// The same values as a new starting point, whose gradient [`backward`](Self::backward) leaves in
    /// [`grad`](Self::grad).
    pub fn requires_grad(&self) -> Result<Self> {
        self.expect_float("requires_grad")?;
        if record::is_recording() {
            return self.detach().unary_op(Op::Watch, self.shape());
        }
        let machine = Eager::new(self.device, &self.layer);
        let tape = Tape::new(&machine, self.shape(), Vec::new(), Origin::Leaf(Mutex::new(None)));
        Ok(Self::stored(self.array()?.clone(), Some(tape), &machine))
    }

    /// The same values, which no gradient flows through.
    #[must_use]
    pub fn detach(&self) -> Self {
        match &self.body {
            Body::Stored(array, _) => Self { body: Body::Stored(array.clone(), None), ..self.clone() },
            // One from a recording that has ended fails wherever it is used.
            Body::Recorded { .. } => self.unary_op(Op::Detach, self.shape()).unwrap_or_else(|_| self.clone()),
        }
    }

    /// The gradient gathered so far by a tensor from [`requires_grad`](Self::requires_grad) or [`Param::on`].
    pub fn grad(&self) -> Option<Self> {
        if let Body::Stored(_, tape) = &self.body {
            record::refuse("the gradient of a tensor from outside");
            let gradient = tape.as_ref()?.gradient()?;
            let device = if gradient.device().same_memory(self.device) { self.device } else { gradient.device() };
            return Some(Self::stored(gradient, None, &Eager::new(device, &self.layer)));
        }
        let recorded = record::active(|recorder| {
            let watch = self.value(recorder).ok()?;
            let gradient = recorder.gradient_of(watch)?;
            Self::recorded(recorder, gradient).ok()
        });
        recorded.flatten()
    }

    /// Adds this single number's gradient to each parameter and starting point that it depends on. What the
    /// operations kept for this is freed on the way, so it can be done once.
    pub fn backward(&self) -> Result<()> {
        self.pass_back(None)
    }

    /// Whether a gradient would flow back from it.
    pub(crate) fn is_tracked(&self) -> bool {
        let Body::Recorded { value, .. } = self.body else { return self.tape().is_some() };
        let tracked = record::active(|recorder| Some(recorder.open().ok()?.graph.values.get(value)?.tracked));
        tracked.flatten().unwrap_or(false)
    }

    fn pass_back(&self, only: Option<&HashSet<u64>>) -> Result<()> {
        ensure!(self.count() == 1, Shape, "backward needs a single number, but the shape is {:?}", self.shape());
        let unconnected = || error!(Invalid, "backward: the value depends on nothing that is being trained");
        let recorded = record::active(|recorder| {
            let loss = self.value(recorder)?;
            if recorder.open()?.graph.values[loss].tracked { recorder.backward(loss, only) } else { Err(unconnected()) }
        });
        recorded.unwrap_or_else(|| self.array().and(self.tape().ok_or_else(unconnected))?.backward(only))
    }
}

/// [`Tensor::backward`], which leaves all gradients as they are but those of `parameters`.
pub fn backward_to(loss: &Tensor, parameters: &[Param]) -> Result<()> {
    loss.pass_back(Some(&parameters.iter().map(param::id).collect()))
}
