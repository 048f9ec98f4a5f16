//! Data-parallel gradient descent that averages one layer's gradient while it computes the next.
//!
//!     cargo build --release --bins --example train
//!     target/release/tagwire run -n 2 target/release/examples/train [STEPS]
//!
//! Calling `all_reduce` starts it, and the worker's driver thread carries it on while this thread computes. So all
//! that overlapping takes is to await later. It gains where there is a spare core or a network to wait for; where the
//! ranks already fill every core, the driver thread can only take turns with them.

use std::time::{Duration, Instant};

use tagwire::{Group, Op};

/// The model is a linear map, whose outputs are cut into layers that get their gradients one after another.
const LAYERS: usize = 8;
/// An unoptimised build would need minutes for the full model.
const OUTPUTS_PER_LAYER: usize = if cfg!(debug_assertions) { 2 } else { 128 };
const INPUTS: usize = 1024;
const SAMPLES_PER_RANK: usize = 8;
/// About the inverse of an input's squared length, shared among a rank's samples.
const LEARNING_RATE: f32 = 2.0 * SAMPLES_PER_RANK as f32 / INPUTS as f32;

struct Sample {
    input: Vec<f32>,
    target: Vec<f32>,
}

/// Repeatable noise between -1 and 1.
fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = (state ^ state >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| next()).collect()
}

/// Eight sums side by side, which the compiler can keep in one vector.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum()
}

/// Fills `gradient` for one layer, and returns that layer's squared error.
fn backward(layer: usize, weights: &[f32], samples: &[Sample], gradient: &mut [f32]) -> f32 {
    let mut squared_error = 0.0;
    gradient.fill(0.0);
    for (output, (weights, gradient)) in weights.chunks(INPUTS).zip(gradient.chunks_mut(INPUTS)).enumerate() {
        for sample in samples {
            let error = dot(weights, &sample.input) - sample.target[layer * OUTPUTS_PER_LAYER + output];
            squared_error += error * error;
            let scale = error / samples.len() as f32;
            gradient.iter_mut().zip(&sample.input).for_each(|(slope, input)| *slope += scale * input);
        }
    }
    squared_error
}

struct Run {
    weights: Vec<Vec<f32>>,
    losses: Vec<f32>,
    time: Duration,
}

async fn train(world: &Group, samples: &[Sample], steps: usize, overlap: bool) -> tagwire::Result<Run> {
    let mut weights = vec![vec![0.0; OUTPUTS_PER_LAYER * INPUTS]; LAYERS];
    let mut gradients = weights.clone();
    let mut losses = Vec::new();
    world.barrier().await?;
    let start = Instant::now();
    for _ in 0..steps {
        let (mut squared_error, mut in_flight) = (0.0, Vec::new());
        for (layer, mut gradient) in std::mem::take(&mut gradients).into_iter().enumerate() {
            squared_error += backward(layer, &weights[layer], samples, &mut gradient);
            let average = world.all_reduce(gradient, Op::Average);
            if overlap { in_flight.push(average) } else { gradients.push(average.await?) }
        }
        gradients.extend(futures::future::try_join_all(in_flight).await?);
        for (weights, gradient) in weights.iter_mut().zip(&gradients) {
            weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= LEARNING_RATE * slope);
        }
        losses.push(squared_error / (LAYERS * OUTPUTS_PER_LAYER * samples.len()) as f32);
    }
    let slowest = world.all_reduce(vec![start.elapsed().as_secs_f64()], Op::Max).await?[0];
    let losses = world.all_reduce(losses, Op::Average).await?;
    Ok(Run { weights, losses, time: Duration::from_secs_f64(slowest) })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let steps = match std::env::args().nth(1).map(|steps| steps.parse()) {
        None => 100,
        Some(Ok(steps @ 1..)) => steps,
        Some(_) => return Err("usage: train [STEPS], with at least one step".into()),
    };
    let world = tagwire::init().await?;
    let samples: Vec<Sample> = (world.rank() * SAMPLES_PER_RANK..)
        .take(SAMPLES_PER_RANK)
        .map(|id| Sample { input: noise(2 * id, INPUTS), target: noise(2 * id + 1, LAYERS * OUTPUTS_PER_LAYER) })
        .collect();

    // Connections are made on first use, which neither timed run should pay for.
    train(&world, &samples, 1, false).await?;
    let waiting = train(&world, &samples, steps, false).await?;
    let overlapped = train(&world, &samples, steps, true).await?;
    if waiting.weights != overlapped.weights {
        return Err("overlapping changed the weights, though reductions are reproducible".into());
    }
    if world.rank() == 0 {
        let per_step = |run: &Run| run.time.as_secs_f64() * 1e3 / steps as f64;
        let (first, last) = (waiting.losses[0], waiting.losses[steps - 1]);
        println!("{} ranks, {steps} steps: loss {first:.3e} -> {last:.3e}, the same in both runs", world.size());
        println!("waiting for each layer: {:.2} ms a step", per_step(&waiting));
        println!("overlapped:             {:.2} ms a step", per_step(&overlapped));
        println!("overlap gained {:+.1}%", 100.0 * (1.0 - per_step(&overlapped) / per_step(&waiting)));
    }
    Ok(world.close().await?)
}
