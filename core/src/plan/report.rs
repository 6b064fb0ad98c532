//! A plan's memory, layer by layer.

/// What a plan holds at its peak. The bytes of `layers` and `other` add up to `peak_bytes`. It prints as a table.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MemoryReport {
    /// Everything that the plan depends on, as names and values for people to read.
    pub arguments: Vec<(String, String)>,
    /// The samples in a step.
    pub batch_size: usize,
    /// The samples that are worked on at once; less than `batch_size` only among ranks, or to meet a budget.
    pub micro_batch_size: usize,
    /// In a plan with a budget, the largest batch that fits it without micro-batches. A run does not look for it.
    pub largest_batch_size: Option<usize>,
    /// All that the run allocates on its device.
    pub peak_bytes: usize,
    /// In the order that they run.
    pub layers: Vec<LayerMemory>,
    /// What belongs to no layer: workspaces, data, and the gaps between buffers.
    pub other: Vec<MemoryRow>,
    /// Memory through the step that sets the peak, one kernel at a time.
    pub timeline: Vec<Moment>,
    /// The place of the peak in `timeline`.
    pub peak_moment: usize,
    /// What was done to meet a budget, and anything else to know before the run.
    pub notes: Vec<String>,
    /// What the host holds outside the plan and grows with the model or the data.
    pub host: Vec<MemoryRow>,
    /// What a run took, once there has been one.
    pub measured: Option<Measured>,
}

/// What one layer holds at the peak, and what it keeps for backward.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LayerMemory {
    /// Its name in the model.
    pub name: String,
    /// Its type, such as `conv2d`.
    pub kind: String,
    /// The shape of its output for one micro-batch.
    pub output_shape: Vec<usize>,
    /// The layer whose kernel does this one's work, and which holds its output.
    pub fused_into: Option<String>,
    /// Its parameters and buffers.
    pub parameter_bytes: usize,
    /// Its parameters' gradients.
    pub gradient_bytes: usize,
    /// The optimizer's state for its parameters.
    pub optimizer_bytes: usize,
    /// Its outputs and their gradients.
    pub activation_bytes: usize,
    /// Its own scratch, such as packed weights.
    pub workspace_bytes: usize,
    /// The bytes that its backward pass needs kept from the forward pass, and no earlier layer's does. This is what the
    /// layer costs wherever the peak falls; it is not part of the sum.
    pub saved_for_backward: usize,
}

impl LayerMemory {
    /// All that it holds at the peak.
    pub fn total_bytes(&self) -> usize {
        self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes + self.workspace_bytes
    }
}

/// A named amount of memory.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MemoryRow {
    /// What it is for.
    pub name: String,
    /// How much it is.
    pub bytes: usize,
}

impl<S: Into<String>> From<(S, usize)> for MemoryRow {
    fn from((name, bytes): (S, usize)) -> Self {
        Self { name: name.into(), bytes }
    }
}

/// What is live while one kernel runs.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Moment {
    /// Such as `backward of 3`.
    pub name: String,
    /// By the name of a layer or of another row. In a model of hundreds of layers, neighbours share one such as `8 to
    /// 15`.
    pub live: Vec<MemoryRow>,
}

/// What a run took, counted where memory is asked of the system, without reference to the plan.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Measured {
    /// The most that was held at once.
    pub peak_bytes: usize,
    /// The number of allocations once the first step had run.
    pub allocations_after_first_step: usize,
    /// What the GPU's driver took for itself in this process, outside the pool.
    pub driver: Vec<MemoryRow>,
}
