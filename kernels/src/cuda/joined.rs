//! Which kernels a GPU can join, and their launches.

use super::expression::{self, Feed, Unpooled};
use super::fast::MULTIPROCESSORS;
use super::norm::{Columns, SPREAD_BYTES, join_spreads};
use super::path::{self, Generation};
use super::{Card, Launch, Operands, launches, scratch_on};
use crate::geometry::product;
use crate::{Conv, Joined, Kernel, Norm, Pass, Real, Target};

/// The most multiprocessors that sum moments, since each takes scratch.
const MOST_MULTIPROCESSORS: usize = 2 * MULTIPROCESSORS;

/// Whether `main` can work out its input at this place from the inputs of `feed`, and gains by it.
pub(crate) fn takes_feed(main: &Kernel, input: usize, feed: &Kernel, target: &Target) -> bool {
    match (main, input, feed) {
        (&Kernel::Conv(ref conv, pass @ Pass::Forward), 0, Kernel::Expression(feed))
        | (&Kernel::Conv(ref conv, pass @ Pass::WeightGradient), 2, Kernel::Expression(feed)) => {
            // A value that many products use may cost more.
            let is_reused = conv.groups == 1 && conv.window.taps() > 1;
            let path = path::fast_conv(conv, pass, target, Generation::Hopper);
            let has_path = path.is_some_and(|path| path.traits().takes_feed);
            has_path && Feed::suits(feed, conv.in_channels, conv.dtype) && (is_reused || Feed::is_cheap(feed))
        }
        (Kernel::MaxPool(pool) | Kernel::AvgPool(pool), 0, Kernel::Expression(feed)) => {
            Feed::suits(feed, pool.channels, pool.dtype) && (!pool.window.overlaps() || Feed::is_cheap(feed))
        }
        (Kernel::Expression(main), _, &Kernel::MaxPoolGradient(pool)) => {
            Unpooled { input, pool, winners: 0 }.suits(main)
        }
        _ => false,
    }
}

/// Whether `main` can sum these moments of its output as it stores that.
pub(crate) fn gives_moments(main: &Kernel, norm: &Norm, target: &Target) -> bool {
    let Kernel::Conv(conv, Pass::Forward) = main else { return false };
    norm.channels == conv.out_channels && moment_parts(conv, target, Generation::Hopper, MULTIPROCESSORS).is_some()
}

/// The moments of its output as a kernel of their own, for a card whose path cannot sum them.
fn moments_apart(conv: &Conv) -> Columns {
    let rows = product([conv.batch, product(conv.stored_output())]);
    let norm =
        Norm { rows, channels: conv.out_channels, epsilon: Real(0.0), batch_statistics: true, dtype: conv.dtype };
    Columns::of_norm(&Kernel::Moments(norm), &norm)
}

fn moment_parts(conv: &Conv, target: &Target, generation: Generation, multiprocessors: usize) -> Option<usize> {
    path::fast_conv(conv, Pass::Forward, target, generation)?.moment_parts(multiprocessors)
}

pub(super) fn scratch_bytes(joined: &Joined, target: &Target, generation: Generation) -> usize {
    let main = scratch_on(&joined.main, target, generation, joined.feed.is_some());
    match &joined.main {
        Kernel::Conv(conv, _) if joined.moments => {
            let apart = || moments_apart(conv).scratch_bytes();
            let parts = moment_parts(conv, target, generation, MOST_MULTIPROCESSORS);
            main.max(parts.map_or_else(apart, |parts| product([parts, conv.out_channels, SPREAD_BYTES])))
        }
        _ => main,
    }
}

pub(super) fn lower(joined: &Joined, operands: &Operands) -> Vec<Launch> {
    let (fed_from, own) = operands.arguments.split_at(joined.feed_inputs());
    let (own, moments) = own.split_at(own.len() - if joined.moments { 2 } else { 0 });
    let mut arguments = own.to_vec();
    let feed = match (&joined.main, &joined.feed) {
        (Kernel::Expression(main), &Some((input, Kernel::MaxPoolGradient(pool)))) => {
            arguments[input] = fed_from[0];
            let unpooled = Unpooled { input, pool, winners: fed_from[1] };
            return expression::lower(main, Some(unpooled), &arguments, operands.scratch);
        }
        (_, Some((input, Kernel::Expression(feed)))) => {
            let feed = Feed::new(feed, fed_from);
            arguments[*input] = feed.source;
            Some(feed)
        }
        _ => None,
    };
    let card = &Card { multiprocessors: operands.card.multiprocessors.min(MOST_MULTIPROCESSORS), ..*operands.card };
    let operands = Operands { card, arguments: &arguments, feed: feed.as_ref(), moments: joined.moments, ..*operands };
    let mut launches = launches(&joined.main, &operands);
    if let (Kernel::Conv(conv, _), &[mean, variance]) = (&joined.main, moments) {
        let output = arguments[arguments.len() - 2];
        match moment_parts(conv, operands.target, Generation::of(card), card.multiprocessors) {
            Some(parts) => launches.push(join_spreads(conv.out_channels, parts, moments, operands.scratch)),
            None => launches.extend(moments_apart(conv).lower(&[output, mean, variance], operands.scratch)),
        }
    }
    launches
}
