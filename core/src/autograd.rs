//! Reverse-mode gradients. Rules are tensor code, so one serves both running at once and tracing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::context::{Modes, Phase};
use crate::{Param, Result, Tensor, ensure, error, lock, trace};

/// From the gradient of a result, and which inputs want theirs, to each input's gradient.
type Rule = Box<dyn FnOnce(&Tensor, &[bool]) -> Result<Vec<Option<Tensor>>> + Send>;

/// How a tensor came to be.
pub(crate) struct Node {
    /// Nodes are numbered as they are made, so falling numbers are a valid order for backward.
    number: u64,
    layer: Arc<str>,
    inputs: Vec<Option<Arc<Node>>>,
    origin: Origin,
}

enum Origin {
    /// Backward takes the rule, which frees the tensors that it kept.
    Operation(Mutex<Option<Rule>>),
    Leaf(Mutex<Option<Tensor>>),
    Parameter(Param),
}

/// A loop, because dropping a long chain by recursion would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let mut inputs = std::mem::take(&mut self.inputs);
        while let Some(input) = inputs.pop() {
            if let Some(mut last_owner) = input.and_then(Arc::into_inner) {
                inputs.append(&mut last_owner.inputs);
            }
        }
    }
}

impl Tensor {
    /// The same values as a new starting point, whose gradient [`backward`](Self::backward) leaves in
    /// [`grad`](Self::grad).
    pub fn requires_grad(&self) -> Result<Self> {
        self.expect_float("requires_grad")?;
        Ok(self.detach().with_node(Vec::new(), Origin::Leaf(Mutex::new(None))))
    }

    /// The same values, which no gradient flows through.
    #[must_use]
    pub fn detach(&self) -> Self {
        Self { samples: self.samples, ..self.plain() }
    }

    /// The gradient gathered so far by a tensor from [`requires_grad`](Self::requires_grad) or [`Param::on`].
    pub fn grad(&self) -> Option<Self> {
        match &self.node.as_ref()?.origin {
            Origin::Leaf(gradient) => lock(gradient).clone(),
            Origin::Parameter(parameter) => parameter.grad(),
            Origin::Operation(_) => None,
        }
    }

    /// Adds this single number's gradient to each parameter and starting point that it depends on. What the
    /// operations kept for this is freed on the way, so it can be done once.
    pub fn backward(&self) -> Result<()> {
        self.backward_from(|| Self::ones(self.shape(), self.device))
    }

    pub(crate) fn backward_from(&self, seed: impl FnOnce() -> Result<Self>) -> Result<()> {
        ensure!(self.layout.len() == 1, Shape, "backward needs a single number, but the shape is {:?}", self.shape());
        let unconnected = || error!(Invalid, "backward: the value depends on nothing that is being trained");
        let root = self.node.clone().ok_or_else(unconnected)?;
        let mut pending = BTreeMap::from([(root.number, (root.clone(), root.enter(seed)?))]);
        while let Some((_, (node, gradient))) = pending.pop_last() {
            trace::charge(&gradient, &node.layer);
            let gradients = node.enter(|| node.pass_back(gradient))?;
            for (input, gradient) in node.inputs.iter().zip(gradients) {
                let (Some(input), Some(gradient)) = (input, gradient) else { continue };
                let earlier = pending.remove(&input.number).map(|(_, earlier)| earlier);
                pending.insert(input.number, (input.clone(), input.enter(|| accumulate(earlier, gradient))?));
            }
        }
        Ok(())
    }

    /// Records how to pass this result's gradient to `inputs`. The rule should keep only `plain` tensors.
    pub(crate) fn track(
        self,
        inputs: &[Option<&Self>],
        rule: impl FnOnce(&Self, &[bool]) -> Result<Vec<Option<Self>>> + Send + 'static,
    ) -> Self {
        let inputs: Vec<_> = inputs.iter().map(|input| input.and_then(|input| input.node.clone())).collect();
        if inputs.iter().all(Option::is_none) || !Modes::current().gradients {
            return self;
        }
        self.with_node(inputs, Origin::Operation(Mutex::new(Some(Box::new(rule)))))
    }

    pub(crate) fn track_one(self, input: &Self, rule: impl FnOnce(&Self) -> Result<Self> + Send + 'static) -> Self {
        self.track(&[Some(input)], |gradient, _| Ok(vec![Some(rule(gradient)?)]))
    }

    pub(crate) fn track_parameter(self, parameter: &Param) -> Self {
        self.with_node(Vec::new(), Origin::Parameter(parameter.clone()))
    }

    fn with_node(self, inputs: Vec<Option<Arc<Node>>>, origin: Origin) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let layer = Modes::current().layer.unwrap_or_else(|| self.layer.clone());
        let node = Node { number: COUNT.fetch_add(1, Ordering::Relaxed), layer, inputs, origin };
        Self { node: Some(Arc::new(node)), ..self }
    }
}

impl Node {
    fn enter<T>(&self, body: impl FnOnce() -> T) -> T {
        let layer = Some(self.layer.clone());
        Modes::with(|modes| *modes = Modes { layer, gradients: false, phase: Phase::Backward, ..*modes }, body)
    }

    fn pass_back(&self, gradient: Tensor) -> Result<Vec<Option<Tensor>>> {
        match &self.origin {
            Origin::Operation(rule) => {
                let spent = || error!(Invalid, "backward has already run through this value; run forward again");
                let rule = lock(rule).take().ok_or_else(spent)?;
                return rule(&gradient, &self.inputs.iter().map(Option::is_some).collect::<Vec<_>>());
            }
            Origin::Leaf(sum) => {
                let mut sum = lock(sum);
                *sum = Some(accumulate(sum.clone(), gradient)?);
            }
            Origin::Parameter(parameter) => parameter.add_gradient(gradient)?,
        }
        Ok(Vec::new())
    }
}

pub(crate) fn accumulate(sum: Option<Tensor>, gradient: Tensor) -> Result<Tensor> {
    match sum {
        Some(sum) => sum + gradient,
        None => Ok(gradient),
    }
}
