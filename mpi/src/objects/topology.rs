//! The neighbourhoods that a communicator can have.

use crate::abi;
use crate::error::Result;

pub enum Topology {
    Cartesian(Grid),
    Graph(Graph),
    Distributed(Adjacency),
}

/// Its last dimension varies fastest.
pub struct Grid {
    pub dims: Vec<i32>,
    pub periods: Vec<bool>,
}

impl Grid {
    /// `None` on overflow.
    pub fn size(&self) -> Option<i32> {
        self.dims.iter().try_fold(1i32, |size, &len| size.checked_mul(len))
    }

    pub fn coordinates(&self, mut rank: i32) -> Vec<i32> {
        let mut coordinates = vec![0; self.dims.len()];
        for (coordinate, len) in coordinates.iter_mut().zip(&self.dims).rev() {
            (*coordinate, rank) = (rank % len, rank / len);
        }
        coordinates
    }

    /// `None` beyond an edge that is not periodic.
    pub fn rank(&self, coordinates: impl IntoIterator<Item = i64>) -> Option<i32> {
        coordinates.into_iter().zip(self.dims.iter().zip(&self.periods)).try_fold(0, |rank, (at, (&len, &wraps))| {
            (wraps || (0..len.into()).contains(&at)).then(|| rank * len + at.rem_euclid(len.into()) as i32)
        })
    }

    /// The rank that lies `steps` from `rank` along a dimension, or `MPI_PROC_NULL`.
    pub fn shifted(&self, rank: i32, dimension: usize, steps: i64) -> i32 {
        let mut coordinates: Vec<i64> = self.coordinates(rank).into_iter().map(i64::from).collect();
        coordinates[dimension] += steps;
        self.rank(coordinates).unwrap_or(abi::PROC_NULL)
    }
}

pub struct Graph {
    /// Where each node's edges end.
    pub index: Vec<i32>,
    pub edges: Vec<i32>,
}

impl Graph {
    pub fn neighbours(&self, rank: i32) -> Result<&[i32]> {
        let (node, nodes) = (rank as usize, self.index.len());
        ensure!(node < nodes, ERR_RANK, "the rank is {rank}, but the graph has {nodes} nodes");
        Ok(&self.edges[node.checked_sub(1).map_or(0, |before| self.index[before] as usize)..self.index[node] as usize])
    }
}

/// This rank's edges, each as a rank and a weight.
pub struct Adjacency {
    pub sources: Vec<[i32; 2]>,
    pub destinations: Vec<[i32; 2]>,
    pub is_weighted: bool,
}

/// Whom a neighbourhood collective receives from and sends to, in the order of its blocks. Each is a rank and a tag.
pub struct Neighbours {
    pub sources: Vec<(i32, u32)>,
    pub destinations: Vec<(i32, u32)>,
}

impl Topology {
    pub fn neighbours(&self, rank: i32) -> Result<Neighbours> {
        let untagged = |edges: &[[i32; 2]]| edges.iter().map(|edge| (edge[0], 0)).collect();
        Ok(match self {
            // In a periodic dimension of one or two ranks both neighbours are the same, so the tag says which way a
            // block goes.
            Topology::Cartesian(grid) => {
                let ranks =
                    (0..grid.dims.len()).flat_map(|dimension| [-1, 1].map(|way| grid.shifted(rank, dimension, way)));
                let destinations: Vec<_> = ranks.zip(0..).collect();
                Neighbours { sources: destinations.iter().map(|&(rank, way)| (rank, way ^ 1)).collect(), destinations }
            }
            Topology::Graph(graph) => {
                let sources: Vec<_> = graph.neighbours(rank)?.iter().map(|&rank| (rank, 0)).collect();
                Neighbours { destinations: sources.clone(), sources }
            }
            Topology::Distributed(own) => {
                Neighbours { sources: untagged(&own.sources), destinations: untagged(&own.destinations) }
            }
        })
    }
}

/// `count` factors of `product`, largest first, of which none exceeds `most` and the first is as small as can be.
pub fn balanced_factors(product: i32, count: usize, most: i32) -> Option<Vec<i32>> {
    if product == 1 || count == 0 {
        return (product == 1).then(|| vec![1; count]);
    }
    let small = (1..=product.isqrt()).filter(|divisor| product % divisor == 0);
    let divisors = small.clone().chain(small.rev().map(|divisor| product / divisor));
    let reaches = |first: &i32| first.checked_pow(count.min(32) as u32).is_none_or(|power| power >= product);
    divisors
        .filter(reaches)
        .take_while(|&first| first <= most)
        .find_map(|first| balanced_factors(product / first, count - 1, first).map(|rest| [vec![first], rest].concat()))
}
