//! A user's closure as work to plan.

use std::cell::RefCell;
use std::collections::HashMap;

use tare_core::graph::{CellId, Form};
use tare_core::param::{self, Used};
use tare_core::trace::{self, Recorded};
use tare_core::{Result, Tensor, ensure};

use super::programs::Programs;
use super::shapes::{InputShapes, form};
use super::work::{Body, Choice, Residence, Work};

type Code<'a> = dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a;

#[derive(Clone, Copy)]
pub(super) struct Closure<'a> {
    pub shapes: &'a InputShapes,
    pub code: &'a RefCell<Code<'a>>,
}

#[derive(Default)]
pub(super) struct Ports {
    pub inputs: Vec<CellId>,
    pub results: Vec<CellId>,
    /// The results' forms, by the number of samples that a program takes.
    pub result_forms: HashMap<usize, Vec<Form>>,
    /// For each result, whether it comes in pieces, one from each micro-batch of each rank.
    pub in_pieces: Vec<bool>,
    pub programs: Programs,
    pub used: Vec<Used>,
}

impl Closure<'_> {
    fn declare(&self, batch: usize, micro_batch: usize, sizes: &[usize]) -> Result<Ports> {
        let cell = |form: &Form| trace::cell("inputs", &form.shape, form.dtype);
        let inputs = self.shapes.at(micro_batch).iter().map(cell).collect::<Result<_>>()?;
        let mut ports = Ports { inputs, ..Ports::default() };
        let programs = Programs::record(batch, micro_batch, sizes, |size| self.call(&mut ports, size))?;
        Ok(Ports { programs, ..ports })
    }

    fn call(&self, ports: &mut Ports, size: usize) -> Result<()> {
        let forms = self.shapes.at(size);
        let inputs = ports.inputs.iter().zip(&forms).map(|(&cell, form)| trace::input(cell, &form.shape));
        let results = self.code.borrow_mut()(&inputs.collect::<Result<Vec<_>>>()?)?;
        let forms: Vec<_> = results.iter().map(|result| form(result.shape(), result.dtype())).collect();
        if ports.result_forms.is_empty() {
            let cell = |form: &Form| trace::cell("results", &form.shape, form.dtype);
            ports.results = forms.iter().map(cell).collect::<Result<_>>()?;
        }
        let first = ports.results.len();
        ensure!(results.len() == first, Invalid, "the step gave {first} results at first, and then {}", results.len());
        ports.result_forms.insert(size, forms);
        ports.results.iter().zip(&results).try_for_each(|(&cell, result)| trace::store(cell, result))
    }
}

impl Body for Closure<'_> {
    type Ports = Ports;

    const QUEUE_ROWS: usize = 1;

    fn largest_useful_batch(&self) -> usize {
        self.shapes.batch()
    }

    fn residence(&self) -> Residence {
        Residence::Host
    }

    fn lens(work: &Work<Self>) -> Vec<usize> {
        if work.batch == work.body.shapes.batch() { work.body.shapes.sizes() } else { vec![work.batch] }
    }

    fn record(work: &Work<Self>, choice: Choice) -> Result<(Recorded, Ports)> {
        let sizes = work.parts();
        let (mut recorded, mut ports) = work.record(|| work.body.declare(work.batch, choice.micro_batch, &sizes))?;
        ports.used = param::used_by(&recorded).collect();
        let does_something = !ports.results.is_empty() || ports.used.iter().any(|used| used.is_written);
        ensure!(does_something, Invalid, "the step does nothing: it returns no result and changes no parameter");
        work.divide(&mut ports.programs, choice, &mut recorded)?;
        // The results are a program's first writes.
        let by_sample = |result| match ports.programs.is_split() {
            true => work.splittable().as_ref().is_ok_and(|step| step.writes_by_sample(result)),
            false => work.is_shared() && work.shareable().as_ref().is_ok_and(|step| step.writes_by_sample(result)),
        };
        ports.in_pieces = (0..ports.results.len()).map(by_sample).collect();
        Ok((recorded, ports))
    }

    fn declare_one(&self, size: usize) -> Result<()> {
        self.declare(self.shapes.batch(), size, &[size]).map(drop)
    }
}
