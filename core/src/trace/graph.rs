//! What a trace records: buffers, and programs of kernels over them.

use std::sync::Arc;

use tare_kernels::{Function, Kernel, Target};

use crate::context::Phase;
use crate::tensor::Storage;
use crate::{Device, Param, Tensor};

/// One program of a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program(pub(crate) usize);

/// Programs that share a model and its inputs. One runs at a time.
#[derive(Clone)]
pub struct Graph {
    pub(crate) id: u64,
    pub(crate) device: Device,
    pub(crate) target: Target,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) programs: Vec<Vec<Step>>,
    pub(crate) parameters: Vec<Held>,
    pub(crate) constants: Vec<(usize, Arc<[u8]>)>,
    pub(crate) layers: Vec<Layer>,
    pub(super) coupling: Option<String>,
    /// The arguments of the forward operations, apart from the batch size.
    pub(super) formula: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Buffer {
    pub bytes: usize,
    /// The row of the report that pays for it.
    pub owner: Arc<str>,
    pub role: Role,
    /// The buffer that this one is a part of, and where.
    pub parent: Option<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Parameter,
    Gradient,
    Optimizer,
    /// Data, constants and results: what the host reads and writes.
    Input,
    /// Holds its parts side by side, so that one kernel can update them all.
    Flat,
    Activation,
    Scratch,
}

impl Role {
    /// Whether its contents last from one run of a program to the next.
    pub fn persists(self) -> bool {
        !matches!(self, Self::Activation | Self::Scratch)
    }
}

/// A kernel's argument: bytes of a buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Slot {
    pub buffer: usize,
    pub offset: usize,
    pub bytes: usize,
}

#[derive(Clone)]
pub(crate) struct Step {
    pub kernel: Kernel,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub scratch: Option<usize>,
    pub layer: Arc<str>,
    pub phase: Phase,
}

impl Step {
    pub fn reads(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().flatten().map(|slot| slot.buffer)
    }

    pub fn writes(&self) -> impl Iterator<Item = usize> {
        self.outputs.iter().flatten().map(|slot| slot.buffer)
    }

    pub fn touches(&self) -> impl Iterator<Item = usize> {
        self.reads().chain(self.writes()).chain(self.scratch)
    }
}

/// A parameter's buffers.
#[derive(Clone)]
pub(crate) struct Held {
    pub parameter: Param,
    pub value: usize,
    pub gradient: Option<usize>,
    pub moments: Vec<usize>,
    pub assigned: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Layer {
    pub name: String,
    pub kind: String,
    pub output_shape: Option<Vec<usize>>,
    pub fused_into: Option<String>,
}

impl Graph {
    /// What makes a sample's gradient depend on the rest of its batch, if anything does. That rules micro-batches out.
    pub fn coupling(&self) -> Option<&str> {
        self.coupling.as_deref()
    }

    /// Whether two graphs of one program, traced at different batch sizes, use the same arguments and constants. Code
    /// that divides by the batch size does not, and cannot be split into micro-batches either.
    pub fn same_formula(&self, other: &Self) -> bool {
        let is_fill = |step: &&Step| {
            step.phase == Phase::Forward && matches!(step.kernel, Kernel::Map { function: Function::Fill(_), .. })
        };
        let [ours, theirs] = [self, other].map(|graph| {
            let fills: Vec<_> = graph.programs[0].iter().filter(is_fill).map(|step| &step.kernel).collect();
            (&graph.formula, fills, graph.constants.iter().map(|(_, bytes)| bytes).collect::<Vec<_>>())
        });
        ours == theirs
    }

    /// The parameters and buffers that the programs use.
    pub fn parameters(&self) -> impl Iterator<Item = &Param> {
        self.parameters.iter().map(|held| &held.parameter)
    }

    pub(crate) fn buffer_of(&self, tensor: &Tensor) -> Option<usize> {
        match tensor.storage {
            Storage::Traced { trace, buffer } if trace == self.id => Some(buffer),
            _ => None,
        }
    }

    pub(crate) fn add_buffer(&mut self, bytes: usize, owner: &Arc<str>, role: Role) -> usize {
        self.buffers.push(Buffer { bytes, owner: owner.clone(), role, parent: None });
        self.buffers.len() - 1
    }

    /// The outermost buffer that holds this one, and where.
    pub(crate) fn root(&self, buffer: usize) -> (usize, usize) {
        self.buffers[buffer].parent.map_or((buffer, 0), |(parent, offset)| {
            let (root, start) = self.root(parent);
            (root, start + offset)
        })
    }

    pub(crate) fn persists(&self, buffer: usize) -> bool {
        self.buffers[self.root(buffer).0].role.persists()
    }

    pub(crate) fn layer(&mut self, name: &str) -> &mut Layer {
        let index = self.layers.iter().position(|layer| layer.name == name).unwrap_or_else(|| {
            self.layers.push(Layer { name: name.into(), ..Layer::default() });
            self.layers.len() - 1
        });
        &mut self.layers[index]
    }

    /// Removes the steps that nothing lasting depends on.
    pub(crate) fn prune(&self, steps: &mut Vec<Step>) {
        let mut needed = vec![false; self.buffers.len()];
        steps.reverse();
        steps.retain(|step| {
            let keep = step.writes().any(|buffer| needed[buffer] || self.persists(buffer));
            step.reads().for_each(|buffer| needed[buffer] |= keep);
            keep
        });
        steps.reverse();
    }
}
