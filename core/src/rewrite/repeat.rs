//! Computes a cheap value again in the backward pass instead of saving it, where that saves memory or a store.
//!
//! Values are weighed in the order that they are made. One is repeated if all that it comes from is saved anyway, or if
//! one tensor that is stored anyway can be saved in its place.

use std::collections::{BTreeSet, HashSet};

use crate::graph::{Graph, Node, Op, Phase, Site, ValueId};

/// The most operations that are repeated for one value.
const LONGEST: usize = 12;
/// The most tensors of its own size that are read again for one value.
const MOST_READS: usize = 3;
/// A tensor that is this many times smaller than the value, such as a mean, costs nothing worth counting.
const SMALL: usize = 4;

pub(super) fn repeat_cheap_work(mut graph: Graph) -> Graph {
    let repeated = choose(&graph);
    graph.spared_bytes = spared_bytes(&graph, &repeated);
    graph.rebuilt(|graph, mut node| {
        if node.site.phase == Phase::Backward {
            // Each use gets a copy of its own, which can join the user's chain.
            node.inputs.iter_mut().for_each(|input| *input = again(graph, *input, &repeated, &node.site));
        }
        graph.push(node);
        None
    })
}

/// The repeated values that a product's gradient needs, less the largest, since each is there again while it is used.
fn spared_bytes(graph: &Graph, repeated: &HashSet<ValueId>) -> usize {
    let products = graph.nodes.iter().filter(|node| node.site.phase == Phase::Backward && node.op.is_product());
    let read: HashSet<_> = products.flat_map(|node| &node.inputs).map(|&input| graph.base(input)).collect();
    let bytes = read.intersection(repeated).map(|&value| graph.form(value).count().saturating_mul(size_of::<f32>()));
    bytes.clone().fold(0, usize::saturating_add) - bytes.max().unwrap_or(0)
}

fn again(graph: &mut Graph, value: ValueId, repeated: &HashSet<ValueId>, site: &Site) -> ValueId {
    if graph.maker(value).site.phase != Phase::Forward || !repeated.contains(&graph.base(value)) {
        return value;
    }
    let Node { op, inputs, .. } = graph.maker(value).clone();
    let inputs = inputs.into_iter().map(|input| again(graph, input, repeated, site)).collect();
    let copy = graph.add_one(op, inputs, graph.form(value).clone(), site);
    graph.values[copy].owner = graph.values[value].owner.clone();
    copy
}

/// What repeating a value takes.
#[derive(Default)]
struct Recipe {
    steps: Vec<ValueId>,
    /// The tensors that it reads, apart from those that are small or always there.
    reads: Vec<ValueId>,
    small: Vec<ValueId>,
}

fn choose(graph: &Graph) -> HashSet<ValueId> {
    let mut needed = BTreeSet::new();
    let mut stored = HashSet::new();
    for node in &graph.nodes {
        for &input in node.inputs.iter().filter(|&&input| graph.maker(input).site.phase == Phase::Forward) {
            let base = graph.base(input);
            if node.site.phase == Phase::Backward {
                needed.insert((graph.place(base), base));
            } else if !node.op.joins_chains() {
                stored.insert(base);
            }
        }
    }
    let mut saved = HashSet::new();
    let mut repeated = HashSet::new();
    for (_, value) in needed {
        match recipe_worth_using(graph, value, &saved, stored.contains(&value)) {
            Some(recipe) => {
                repeated.extend(recipe.steps);
                saved.extend(recipe.reads.into_iter().chain(recipe.small));
            }
            None => _ = saved.insert(value),
        }
    }
    &repeated - &saved
}

fn recipe_worth_using(graph: &Graph, value: ValueId, saved: &HashSet<ValueId>, is_stored: bool) -> Option<Recipe> {
    let count = graph.form(value).count();
    let recipe = Search { graph, saved, count }.recipe(value, LONGEST)?;
    // What follows a fold is small, and comes from the fold's own kernel.
    let follows_fold = recipe.reads.iter().any(|&read| matches!(graph.maker(read).op, Op::Fold(..)));
    let is_free = recipe.reads.len() <= MOST_READS && recipe.reads.iter().all(|read| saved.contains(read));
    let is_swap = !is_stored && matches!(recipe.reads[..], [read] if graph.form(read).count() <= count);
    // A residual block's output would take a pass of its own over several tensors.
    let has_norm = recipe.steps.iter().any(|&step| matches!(graph.maker(step).op, Op::Standardize(_)));
    let ends_block = is_stored && has_norm && recipe.reads.len() > 1;
    (!follows_fold && !ends_block && (is_free || is_swap)).then_some(recipe)
}

struct Search<'a> {
    graph: &'a Graph,
    saved: &'a HashSet<ValueId>,
    /// The elements of the value that is being weighed.
    count: usize,
}

impl Search<'_> {
    /// How to make `value` again in at most `room` operations.
    fn recipe(&self, value: ValueId, room: usize) -> Option<Recipe> {
        let node = self.graph.maker(value);
        if !node.op.is_elementwise() || node.site.phase != Phase::Forward || room == 0 {
            return None;
        }
        let mut recipe = Recipe { steps: vec![value], ..Recipe::default() };
        for input in node.inputs.iter().map(|&input| self.graph.base(input)) {
            let maker = &self.graph.maker(input).op;
            if matches!(maker, Op::Read(_) | Op::Input(_) | Op::Constant(_) | Op::Number(_) | Op::Key) {
                continue;
            }
            if self.graph.form(input).count() * SMALL <= self.count {
                recipe.small.push(input);
                continue;
            }
            let inner = (!self.saved.contains(&input)).then(|| self.recipe(input, room - recipe.steps.len()));
            match inner.flatten().filter(|inner| !self.is_join(inner)) {
                Some(inner) => {
                    recipe.steps.extend(inner.steps);
                    recipe.reads.extend(inner.reads);
                    recipe.small.extend(inner.small);
                }
                None => recipe.reads.push(input),
            }
        }
        recipe.reads.sort_unstable();
        recipe.reads.dedup();
        Some(recipe)
    }

    /// Whether several tensors meet here, as in a residual sum, so that the result is the cheaper thing to save.
    fn is_join(&self, recipe: &Recipe) -> bool {
        recipe.reads.len() > 1 && recipe.reads.iter().any(|read| !self.saved.contains(read))
    }
}
