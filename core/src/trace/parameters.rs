//! Parameters inside a trace: their values, their gradients, and the one kernel that updates them all.

use std::sync::Arc;

use tare_kernels::{ALIGNMENT, Binary, Control, Function, Kernel, Reduction, Update};

use super::{Held, Role, Samples, Tracer, active, with};
use crate::context::{Modes, Phase};
use crate::dispatch::emit;
use crate::layout::{Layout, row_major};
use crate::param::id;
use crate::{DType, Param, Result, Tensor, ensure};

impl Tracer {
    fn floats(&self, buffer: usize, shape: &[usize]) -> Result<Tensor> {
        Ok(self.tensor(buffer, Layout::contiguous(shape)?, DType::F32))
    }

    /// The place of a parameter in the graph's list, where it is entered on first use.
    fn held(&mut self, parameter: &Param) -> Result<usize> {
        let graph = &mut self.graph;
        if let Some(index) = graph.parameters.iter().position(|held| id(&held.parameter) == id(parameter)) {
            return Ok(index);
        }
        let bytes = Layout::contiguous(parameter.shape())?.len() * DType::F32.size();
        let owner: Arc<str> = Modes::current().layer.unwrap_or_else(|| parameter.name().into());
        graph.layer(&owner);
        let value = graph.add_buffer(bytes, &owner, Role::Parameter);
        let held = Held { parameter: parameter.clone(), value, gradient: None, moments: Vec::new(), assigned: false };
        graph.parameters.push(held);
        Ok(graph.parameters.len() - 1)
    }

    fn sibling(&mut self, value: usize, role: Role) -> usize {
        let (bytes, owner) = (self.graph.buffers[value].bytes, self.graph.buffers[value].owner.clone());
        self.graph.add_buffer(bytes, &owner, role)
    }

    /// The gradients that an earlier program writes and this one does not, as when a short batch skips a layer.
    fn stale_gradients(&mut self) -> Result<Vec<Tensor>> {
        let (written, mut stale) = (self.open()?.written.clone(), Vec::new());
        for Held { parameter, gradient, .. } in &self.graph.parameters {
            let Some(gradient) = *gradient else { continue };
            let is_updated = self.flat.is_empty() || self.graph.buffers[gradient].parent.is_some();
            ensure!(is_updated, Invalid, "{} is trained here, but not by a full batch", parameter.name());
            if !written.contains(&gradient) {
                stale.push(self.floats(gradient, parameter.shape())?);
            }
        }
        Ok(stale)
    }

    /// Lays the parameters that have gradients side by side, and likewise their gradients and each moment.
    fn flatten(&mut self, moments: usize) {
        self.flat = (0..2 + moments).map(|_| self.graph.add_buffer(0, &"optimizer".into(), Role::Flat)).collect();
        for index in 0..self.graph.parameters.len() {
            let Held { value, gradient: Some(gradient), .. } = self.graph.parameters[index] else { continue };
            let moments: Vec<_> = (0..moments).map(|_| self.sibling(value, Role::Optimizer)).collect();
            let buffers = &mut self.graph.buffers;
            for (&part, &flat) in [value, gradient].iter().chain(&moments).zip(&self.flat) {
                buffers[part].parent = Some((flat, buffers[flat].bytes));
                buffers[flat].bytes += buffers[part].bytes.next_multiple_of(ALIGNMENT);
            }
            self.graph.parameters[index].moments = moments;
        }
    }
}

pub(crate) fn parameter(parameter: &Param) -> Result<Tensor> {
    with(|tracer| {
        let index = tracer.held(parameter)?;
        let value = tracer.floats(tracer.graph.parameters[index].value, parameter.shape())?;
        let tracked = || if parameter.is_trainable() { value.track_parameter(parameter) } else { value };
        Ok(tracer.open()?.parameters.entry(id(parameter)).or_insert_with(tracked).clone())
    })
}

/// The parameter's buffer changes only at the end of the program, so that backward and recomputation still find the
/// old value there, and the change happens once.
pub(crate) fn assign(parameter: &Param, value: &Tensor) -> Result<()> {
    Samples::couple("assigning to a parameter");
    let is_lasting = with(|tracer| Ok(tracer.graph.buffer_of(value).is_some_and(|at| tracer.graph.persists(at))))?;
    let value = if is_lasting { value.copy(&row_major(value.rank()), DType::F32)? } else { value.to_f32()?.plain() };
    with(|tracer| {
        let index = tracer.held(parameter)?;
        tracer.graph.parameters[index].assigned = true;
        let destination = tracer.floats(tracer.graph.parameters[index].value, parameter.shape())?;
        let open = tracer.open()?;
        open.parameters.insert(id(parameter), value.clone());
        open.assignments.push((destination, value));
        Ok(())
    })
}

pub(super) fn apply_assignments() -> Result<()> {
    let assignments = with(|tracer| Ok(std::mem::take(&mut tracer.open()?.assignments)))?;
    in_update(|| assignments.iter().try_for_each(|(destination, value)| destination.write(Function::Copy, &[value])))
}

pub(crate) fn add_gradient(parameter: &Param, gradient: &Tensor) -> Result<()> {
    let destination = with(|tracer| {
        let index = tracer.held(parameter)?;
        let Held { value, gradient: known, .. } = tracer.graph.parameters[index];
        let buffer = known.unwrap_or_else(|| tracer.sibling(value, Role::Gradient));
        tracer.graph.parameters[index].gradient = Some(buffer);
        let open = tracer.open()?;
        let adds = !open.written.insert(buffer) || open.accumulating;
        // The kernel that made the gradient can often write it in its final place.
        let graph = &mut tracer.graph;
        let in_order = gradient.dtype == DType::F32 && gradient.layout.is_dense_in(&row_major(gradient.rank()));
        let made = graph.buffer_of(gradient).filter(|&made| {
            !adds && in_order && !graph.persists(made) && graph.buffers[made].bytes == graph.buffers[buffer].bytes
        });
        if let Some(made) = made {
            graph.buffers[made].parent = Some((buffer, 0));
            return Ok(None);
        }
        Ok(Some((tracer.floats(buffer, parameter.shape())?, adds)))
    })?;
    match destination {
        Some((sum, true)) => sum.write(Function::Binary(Binary::Add), &[&sum, gradient]),
        Some((copy, false)) => copy.write(Function::Copy, &[gradient]),
        None => Ok(()),
    }
}

/// Whether this is the gradient that [`backward`] starts from, which need not be multiplied by.
pub(crate) fn is_one(gradient: &Tensor) -> bool {
    let one =
        active(|tracer| tracer.program.as_ref()?.one.filter(|&one| tracer.graph.buffer_of(gradient) == Some(one)));
    one.flatten().is_some()
}

/// Traces the backward pass of a whole batch. It replaces the parameters' gradients.
pub fn backward(loss: &Tensor) -> Result<()> {
    if loss.samples != Samples::Mean {
        Samples::couple("a loss that is not a mean over the batch");
    }
    loss.backward_from(|| {
        let one = Tensor::ones(loss.shape(), loss.device)?;
        with(|tracer| {
            tracer.open()?.one = tracer.graph.buffer_of(&one);
            Ok(one)
        })
    })
}

/// Traces the backward pass of a micro-batch. It adds the control block's `share` of its gradients to the parameters'.
pub fn backward_share(loss: &Tensor) -> Result<()> {
    let control = with(|tracer| {
        tracer.open()?.accumulating = true;
        tracer.open()?.control()
    })?;
    let share = Layout { offset: Control::SHARE_WORD, ..Layout::contiguous(loss.shape())? };
    loss.backward_from(|| Ok(Tensor { dtype: DType::F32, ..control.view(share) }))
}

/// The sum of the squares of a tensor's elements, as clipping needs it.
pub fn squared_norm(tensor: &Tensor) -> Result<Tensor> {
    tensor.reduce(Reduction::SumOfSquares, &row_major(tensor.rank()))?.reshape(&[])
}

/// Traces one optimizer step over every parameter that has a gradient by now; `update.len` is ignored. With `clear`,
/// the gradients are then zeroed, ready for [`backward_share`].
pub fn update(update: Update, clear: bool) -> Result<()> {
    apply_assignments()?;
    if !clear {
        with(Tracer::stale_gradients)?.iter().try_for_each(|gradient| in_update(|| gradient.fill(0.0)))?;
    }
    let (flat, control) = with(|tracer| {
        if tracer.flat.is_empty() {
            tracer.flatten(update.rule.moments());
        }
        let len = tracer.graph.buffers[tracer.flat[0]].bytes / DType::F32.size();
        ensure!(len > 0, Invalid, "there is nothing to train: the loss depends on no parameter that is not frozen");
        let flat = tracer.flat.iter().map(|&buffer| tracer.floats(buffer, &[len])).collect::<Result<Vec<_>>>()?;
        Ok((flat, tracer.open()?.control()?))
    })?;
    let (parameters, gradients) = (&flat[0], &flat[1]);
    in_update(|| {
        let squared_norm = update.clip.map(|_| squared_norm(gradients)).transpose()?;
        emit(
            Kernel::Update(Update { len: parameters.layout.len(), ..update }),
            &[Some(gradients), Some(&control), squared_norm.as_ref()],
            &[Some(parameters), flat.get(2), flat.get(3)],
        )?;
        if clear { gradients.fill(0.0) } else { Ok(()) }
    })
}

fn in_update<T>(body: impl FnOnce() -> T) -> T {
    Modes::with(|modes| (modes.layer, modes.phase) = (None, Phase::Update), body)
}
