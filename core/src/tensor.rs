//! The tensor itself: making one, and reading it back.

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::array::Stored;
use crate::differentiate::{Builder, Saved};
use crate::eager::{Eager, Origin, Tape};
use crate::graph::{Form, Function, Op, Site, ValueId};
use crate::layout::checked_len;
use crate::modes::{Modes, UNOWNED};
use crate::record::{self, Recorder};
use crate::{DType, Device, Init, Real, Result, ensure, error};

/// An array of numbers on a device, with a shape that is known at run time.
///
/// Tensors never change, so cloning one is cheap and views share memory. Operations follow PyTorch's names and rules,
/// and an axis may be counted from the end with a negative number. They run at once, with memory from the device's
/// pool, except while a step is being planned: then they are only recorded, and values cannot be read.
///
/// ```
/// # use tare_core::{Device, Tensor};
/// let x = Tensor::new(&[1.0, 2.0, 3.0, 4.0], &[2, 2], Device::cpu())?.requires_grad()?;
/// let y = (x.matmul(&x)? + 1.0)?.sum_all()?;
/// y.backward()?;
/// assert_eq!(y.item()?, 58.0);
/// assert_eq!(x.grad().unwrap().to_vec()?, [7.0, 11.0, 9.0, 13.0]);
/// # Ok::<(), tare_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) form: Form,
    pub(crate) device: Device,
    /// The layer that made it, which also pays for what is made from it outside any layer.
    pub(crate) layer: Arc<str>,
    pub(crate) body: Body,
}

#[derive(Clone)]
pub(crate) enum Body {
    /// With its history, if a gradient flows back from it.
    Stored(Stored, Option<Arc<Tape>>),
    Recorded {
        program: u64,
        value: ValueId,
    },
}

/// A tensor on the CPU whose values `fill` writes where they are to stay. They start as zeros.
pub fn filled(shape: &[usize], fill: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<Tensor> {
    let bytes = checked_len(shape)? * size_of::<f32>();
    let machine = Eager::unowned(Device::cpu());
    let block = machine.device.allocate(bytes, &machine.layer)?;
    machine.device.zero(block.address(), bytes)?;
    let as_floats = |bytes: &mut [u8]| fill(if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) });
    machine.device.staging(bytes)?.send(block.address(), bytes, as_floats)?;
    Ok(Tensor::stored(Stored::rows(Arc::new(block), shape, DType::F32)?, None, &machine))
}

impl Tensor {
    /// A tensor of `values`, in row-major order.
    #[track_caller]
    pub fn new(values: &[f32], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), Form::floats(shape), device)
    }

    /// A tensor of labels or indices, in row-major order.
    #[track_caller]
    pub fn from_indices(values: &[u32], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), Form { shape: shape.to_vec(), dtype: DType::U32 }, device)
    }

    /// A copy of an array or view of ndarray 0.17.
    pub fn from_ndarray<S: Data<Elem = f32>, D: Dimension>(array: &ArrayBase<S, D>, device: Device) -> Result<Self> {
        Self::new(&array.iter().copied().collect::<Vec<_>>(), array.shape(), device)
    }

    /// A tensor whose elements are all `value`.
    pub fn full(value: f32, shape: &[usize], device: Device) -> Result<Self> {
        let fill = Op::Map(Function::Fill(Real(value)));
        Ok(Self::apply_on(device, &UNOWNED.into(), fill, &[], vec![Form::floats(shape)])?.swap_remove(0))
    }

    /// A tensor of zeros.
    pub fn zeros(shape: &[usize], device: Device) -> Result<Self> {
        Self::full(0.0, shape, device)
    }

    /// A tensor of ones.
    pub fn ones(shape: &[usize], device: Device) -> Result<Self> {
        Self::full(1.0, shape, device)
    }

    /// A tensor drawn from a distribution. One seed gives the same values every time, on every device; in a
    /// planned step it is a constant. [`randn`](Self::randn) and [`rand`](Self::rand) draw anew at each call or run.
    #[track_caller]
    pub fn random(init: Init, seed: u64, shape: &[usize], device: Device) -> Result<Self> {
        Self::new(&init.draw(checked_len(shape)?, seed)?, shape, device)
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.form.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.form.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The same values on another device. Gradients flow back across the copy.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        let Body::Stored(array, tape) = &self.body else { return Ok(Self { device, ..self.clone() }) };
        if record::is_recording() {
            return self.unary_op(Op::Reshape, self.shape()).map(|constant| Self { device, ..constant });
        }
        if array.device().same_memory(device) {
            return Ok(Self { device, ..self.clone() });
        }
        let machine = Eager::unowned(device);
        let copy = machine.fetch(array)?;
        let across = |tape| Tape::new(&machine, self.shape(), vec![Some(tape)], Origin::Transfer(self.device));
        Ok(Self::stored(copy, tape.clone().filter(|_| Modes::current().gradients).map(across), &machine))
    }

    /// The values, in row-major order.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.to_floats()?.plain()?.download()
    }

    /// The values of a tensor of labels or indices, in row-major order.
    pub fn to_indices(&self) -> Result<Vec<u32>> {
        self.expect_indices("to_indices")?;
        self.plain()?.download()
    }

    /// The values as an array of ndarray 0.17.
    pub fn to_ndarray(&self) -> Result<ArrayD<f32>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?).map_err(|cause| error!(Shape, "{cause}"))
    }

    /// The value of a tensor that has just one.
    pub fn item(&self) -> Result<f32> {
        ensure!(self.count() == 1, Shape, "item needs a single element, but the shape is {:?}", self.shape());
        Ok(self.to_vec()?[0])
    }

    #[track_caller]
    fn from_bytes(bytes: &[u8], form: Form, device: Device) -> Result<Self> {
        let len = checked_len(&form.shape)?;
        let given = bytes.len() / form.dtype.size();
        ensure!(given == len, Shape, "the shape {:?} holds {len} values, not {given}", form.shape);
        let site = Site { caller: Some(Location::caller()), ..Modes::current().site(UNOWNED) };
        Self::if_recording(|recorder| constant(recorder, bytes, form.clone(), &site)).unwrap_or_else(|| {
            Ok(Self::stored(Stored::upload(bytes, &form, device, &site.layer)?, None, &Eager::unowned(device)))
        })
    }

    pub(crate) fn stored(array: Stored, tape: Option<Arc<Tape>>, Eager { device, layer, .. }: &Eager) -> Self {
        Self { form: array.form(), device: *device, layer: layer.clone(), body: Body::Stored(array, tape) }
    }

    pub(crate) fn recorded(recorder: &mut Recorder, value: ValueId) -> Result<Self> {
        let device = recorder.recorded.device;
        let open = recorder.open()?;
        let known = &open.graph.values[value];
        let body = Body::Recorded { program: open.id, value };
        Ok(Self { form: known.form.clone(), device, layer: known.owner.clone(), body })
    }

    /// The tensor that `add` puts in the graph, if one is being recorded.
    pub(crate) fn if_recording(add: impl FnOnce(&mut Recorder) -> Result<ValueId>) -> Option<Result<Self>> {
        record::active(|recorder| add(recorder).and_then(|value| Self::recorded(recorder, value)))
    }

    /// Carries out an operation whose operands are known to suit it, or records it. This is the one place where running
    /// at once and planning part ways.
    pub(crate) fn apply_on(
        device: Device,
        outside_layers: &Arc<str>,
        op: Op,
        inputs: &[&Self],
        forms: Vec<Form>,
    ) -> Result<Vec<Self>> {
        forms.iter().try_for_each(|form| checked_len(&form.shape).map(drop))?;
        let modes = Modes::current();
        let layer = modes.layer.unwrap_or_else(|| outside_layers.clone());
        if record::is_recording() {
            let site = Site { layer, phase: modes.phase, caller: None };
            return record::with(|recorder| {
                let values = inputs.iter().map(|input| input.value(recorder)).collect::<Result<_>>()?;
                let outputs = recorder.add(op, values, forms, &site)?;
                outputs.into_iter().map(|output| Self::recorded(recorder, output)).collect()
            });
        }
        let mut machine = Eager { device, precision: modes.precision, layer };
        let arrays = inputs.iter().map(|input| input.array()).collect::<Result<Vec<_>>>()?;
        let outputs = machine.apply(op.clone(), &arrays, forms)?;
        let tapes: Vec<_> = inputs.iter().map(|input| input.tape().cloned()).collect();
        let wanted: Vec<_> = tapes.iter().map(Option::is_some).collect();
        let mut tape = (modes.gradients && op.has_gradient() && wanted.contains(&true)).then(|| {
            let saved = Saved::new(&machine, op, &arrays, &outputs, &wanted);
            Tape::new(&machine, outputs[0].shape(), tapes, Origin::Operation(Mutex::new(Some(saved))))
        });
        Ok(outputs.into_iter().map(|array| Self::stored(array, tape.take(), &machine)).collect())
    }

    /// An operation on the device of its first input.
    pub(crate) fn apply_all(op: Op, inputs: &[&Self], forms: Vec<Form>) -> Result<Vec<Self>> {
        Self::apply_on(inputs[0].device, &inputs[0].layer, op, inputs, forms)
    }

    /// An operation with one result, of numbers.
    pub(crate) fn apply(op: Op, inputs: &[&Self], shape: &[usize]) -> Result<Self> {
        Self::apply_as(op, inputs, shape, DType::F32)
    }

    /// An operation with one result: of indices if `like` is their type, and otherwise of numbers.
    pub(crate) fn apply_as(op: Op, inputs: &[&Self], shape: &[usize], like: DType) -> Result<Self> {
        let dtype = if like == DType::U32 { like } else { DType::F32 };
        Ok(Self::apply_all(op, inputs, vec![Form { shape: shape.to_vec(), dtype }])?.swap_remove(0))
    }

    /// An operation on this tensor alone, which keeps its type.
    pub(crate) fn unary_op(&self, op: Op, shape: &[usize]) -> Result<Self> {
        Ok(Self::apply_all(op, &[self], vec![self.form.shaped(shape)])?.swap_remove(0))
    }

    /// Where it is in the graph that is being recorded. One that was made outside becomes a constant.
    pub(crate) fn value(&self, recorder: &mut Recorder) -> Result<ValueId> {
        let (array, tape) = match &self.body {
            Body::Recorded { program, value } if *program == recorder.open()?.id => return Ok(*value),
            Body::Recorded { .. } => return Err(error!(Invalid, "{NO_VALUES}")),
            Body::Stored(array, tape) => (array, tape),
        };
        let site = Site { layer: self.layer.clone(), phase: crate::graph::Phase::Forward, caller: None };
        if let Some(held) = &mut recorder.held {
            held.push(array.clone());
            let input = Op::Input(held.len() - 1);
            return Ok(recorder.add(input, Vec::new(), vec![self.form.clone()], &site)?[0]);
        }
        ensure!(tape.is_none(), Invalid, "{STALE}");
        let plain = Eager::new(self.device, &self.layer).plain(array)?;
        constant(recorder, &plain.download::<u8>()?, plain.form(), &site)
    }

    pub(crate) fn array(&self) -> Result<&Stored> {
        match &self.body {
            Body::Stored(array, _) => Ok(array),
            Body::Recorded { .. } => Err(error!(Invalid, "{NO_VALUES}")),
        }
    }

    pub(crate) fn tape(&self) -> Option<&Arc<Tape>> {
        if let Body::Stored(_, tape) = &self.body { tape.as_ref() } else { None }
    }

    /// The values in row-major order with no gaps, as `F32` or `U32`.
    pub(crate) fn plain(&self) -> Result<Stored> {
        ensure!(!record::is_recording(), Invalid, "{NO_VALUES}");
        Eager::new(self.device, &self.layer).plain(self.array()?)
    }

    /// Indices as their values; numbers as they are.
    pub(crate) fn to_floats(&self) -> Result<Self> {
        match self.dtype() {
            DType::U32 => Self::apply(Op::Map(Function::FromIndex), &[self], self.shape()),
            _ => Ok(self.clone()),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.form.count()
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape().len()
    }

    pub(crate) fn axis(&self, operation: &str, axis: isize) -> Result<usize> {
        let index = if axis < 0 { self.rank().checked_add_signed(axis) } else { Some(axis as usize) };
        let index = index.filter(|&index| index < self.rank());
        index.ok_or_else(|| error!(Shape, "{operation}: the shape {:?} has no axis {axis}", self.shape()))
    }

    /// [`axis`](Self::axis), for several that must all differ.
    pub(crate) fn axes(&self, operation: &str, axes: &[isize]) -> Result<Vec<usize>> {
        let named = axes.iter().map(|&axis| self.axis(operation, axis)).collect::<Result<Vec<_>>>()?;
        let is_distinct = (0..named.len()).all(|place| !named[..place].contains(&named[place]));
        ensure!(is_distinct, Shape, "{operation}: {axes:?} names an axis twice");
        Ok(named)
    }

    pub(crate) fn expect_float(&self, operation: &str) -> Result<()> {
        let float = matches!(self.dtype(), DType::F32 | DType::Bf16);
        ensure!(float, Shape, "{operation} needs floating-point values, not {:?}; see `to_f32`", self.dtype());
        Ok(())
    }

    pub(crate) fn expect_indices(&self, operation: &str) -> Result<()> {
        ensure!(self.dtype() == DType::U32, Shape, "{operation} needs labels or indices (U32), not {:?}", self.dtype());
        Ok(())
    }
}

/// Equal numbers are recorded as a fill, which takes no memory, and suits a batch of any size.
fn constant(recorder: &mut Recorder, bytes: &[u8], form: Form, site: &Site) -> Result<ValueId> {
    let words = bytes.as_chunks().0;
    let is_fill = form.dtype == DType::F32 && words.iter().all(|word| *word == words[0]);
    let fill = Op::Map(Function::Fill(Real(f32::from_ne_bytes(words[0]))));
    let op = if is_fill { fill } else { Op::Constant(bytes.into()) };
    Ok(recorder.add(op, Vec::new(), vec![form], site)?[0])
}

pub(crate) const NO_VALUES: &str = "a tensor has no values while a step is being recorded, and a recorded tensor has \
    none afterwards, or on another thread; keep reads such as `item` and `to_vec` out of `forward` and the loss";

const STALE: &str = "a tensor that needs a gradient was made outside the planned step, where it would be a constant; \
    call `Param::on` or `requires_grad` inside the step, or `detach` it";

/// The shape, type and device; and the values, when there are few.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {:?}, {}", self.shape(), self.dtype(), self.device)?;
        if let Some(Ok(values)) = (self.count() <= 32).then(|| self.to_vec()) {
            write!(f, ", {values:?}")?;
        }
        f.write_str(")")
    }
}
