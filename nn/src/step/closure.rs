//! A user's closure as work to plan.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;

use tare_core::graph::{CellId, Form};
use tare_core::param::{self, Used};
use tare_core::trace::{self, Recorded};
use tare_core::{Device, Result, Tensor, ensure};

use super::shapes::{InputShapes, form};
use super::sharing::Sharing;
use super::work::{Choice, PlanOptions, Programs, Splitting, Work, record};

pub(super) type Body<'a> = dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a;

pub(super) struct Closure<'a> {
    pub options: &'a PlanOptions,
    pub device: Device,
    pub shapes: InputShapes,
    pub body: &'a RefCell<Body<'a>>,
    pub splitting: Splitting,
    pub sharing: OnceCell<Sharing>,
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
    fn declare(&self, micro_batch: usize, sizes: &[usize]) -> Result<Ports> {
        let cell = |form: &Form| trace::cell("inputs", &form.shape, form.dtype);
        let inputs = self.shapes.at(micro_batch).iter().map(cell).collect::<Result<_>>()?;
        let mut ports = Ports { inputs, ..Ports::default() };
        let programs = Programs::record(self.batch(), micro_batch, sizes, |size| self.call(&mut ports, size))?;
        Ok(Ports { programs, ..ports })
    }

    fn call(&self, ports: &mut Ports, size: usize) -> Result<()> {
        let forms = self.shapes.at(size);
        let inputs = ports.inputs.iter().zip(&forms).map(|(&cell, form)| trace::input(cell, &form.shape));
        let results = self.body.borrow_mut()(&inputs.collect::<Result<Vec<_>>>()?)?;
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

impl Work for Closure<'_> {
    type Ports = Ports;

    fn options(&self) -> &PlanOptions {
        self.options
    }

    fn device(&self) -> Device {
        self.device
    }

    fn batch(&self) -> usize {
        self.shapes.batch()
    }

    fn with_batch(&self, batch: usize) -> Self {
        let shapes = InputShapes { forms: self.shapes.at(batch), ..InputShapes::new() };
        Self { shapes, splitting: Splitting::new(), sharing: OnceCell::new(), ..*self }
    }

    fn largest_useful_batch(&self) -> usize {
        self.batch()
    }

    fn splitting(&self) -> &Splitting {
        &self.splitting
    }

    fn sharing(&self) -> Option<&Sharing> {
        let ranks = &self.options.ranks;
        let look = || Sharing::new(ranks, self.batch(), |size| self.record_one(size));
        (ranks.count() > 1).then(|| self.sharing.get_or_init(look))
    }

    fn lens(&self) -> Vec<usize> {
        self.shapes.sizes()
    }

    fn record(&self, choice: Choice) -> Result<(Recorded, Ports)> {
        let sizes = self.dealing().parts(&self.lens());
        let (mut recorded, mut ports) = record(self.device, || self.declare(choice.micro_batch, &sizes))?;
        ports.used = param::used_by(&recorded).collect();
        let does_something = !ports.results.is_empty() || ports.used.iter().any(|used| used.is_written);
        ensure!(does_something, Invalid, "the step does nothing: it returns no result and changes no parameter");
        self.divide(&mut ports.programs, choice, &mut recorded)?;
        // The results are a program's first writes.
        let by_sample = |result| match choice.micro_batch < self.part() {
            true => self.splittable().as_ref().is_ok_and(|step| step.writes_by_sample(result)),
            false => self.sharing().and_then(|it| it.step.as_ref().ok()).is_some_and(|it| it.writes_by_sample(result)),
        };
        ports.in_pieces = (0..ports.results.len()).map(by_sample).collect();
        Ok((recorded, ports))
    }

    fn record_one(&self, batch: usize) -> Result<Recorded> {
        Ok(record(self.device, || self.declare(batch, &[batch]))?.0)
    }
}
