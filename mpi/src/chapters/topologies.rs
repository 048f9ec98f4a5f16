//! Process topologies, and neighbourhood collectives. Ranks are never reordered.

use std::sync::Arc;

use super::length;
use crate::abi;
use crate::collective::blocks::Blocks::{Regular, Repeated, Typed, Varying};
use crate::collective::exchange::with_neighbours;
use crate::datatype::TypeHandle;
use crate::edge::{Address, Aint, Array, ConstAddress, Count, Displacement, In, Out, UNWEIGHTED, WEIGHTS_EMPTY};
use crate::error::Result;
use crate::objects::comm::{Comm, CommHandle, Communicator};
use crate::objects::info::InfoHandle;
use crate::objects::request::CollectiveForm;
use crate::objects::topology::{Adjacency, Graph, Grid, Topology, balanced_factors};
use crate::progress::block_on;

/// Makes a communicator with `topology` of the ranks that give the same colour.
fn create(comm: &Comm, color: Option<u32>, topology: Topology, out: Out<CommHandle>) -> Result<()> {
    let mut made = comm.split(color, 0)?;
    made.iter_mut().zip([topology]).for_each(|(made, topology)| made.topology = Some(Arc::new(topology)));
    out.set(Communicator::publish(made)?)
}

/// This rank's place in a topology of so many `nodes`, if it has one.
fn place_among(comm: &Comm, nodes: Option<i32>) -> Result<Option<i32>> {
    comm.require_intra()?;
    let nodes = nodes.filter(|&nodes| (0..=comm.size() as i32).contains(&nodes));
    let nodes =
        nodes.ok_or_else(|| error!(ERR_ARG, "the topology does not fit the communicator's {} ranks", comm.size()))?;
    Ok(Some(comm.rank as i32).filter(|&rank| rank < nodes))
}

fn read_grid(ndims: i32, dims: In<i32>, periods: In<bool>) -> Result<Grid> {
    ensure!(ndims >= 0, ERR_DIMS, "ndims is {ndims}, but must not be negative");
    let grid = Grid { dims: dims.read(ndims as usize)?, periods: periods.read(ndims as usize)? };
    ensure!(
        grid.dims.iter().all(|&len| len > 0),
        ERR_DIMS,
        "the dimensions are {:?}, but all must be positive",
        grid.dims
    );
    Ok(grid)
}

fn grid_of(comm: &Comm) -> Result<&Grid> {
    let Some(Topology::Cartesian(grid)) = comm.topology.as_deref() else { return Err(lacks("Cartesian")) };
    Ok(grid)
}

fn graph_of(comm: &Comm) -> Result<&Graph> {
    let Some(Topology::Graph(graph)) = comm.topology.as_deref() else { return Err(lacks("graph")) };
    Ok(graph)
}

fn adjacency_of(comm: &Comm) -> Result<&Adjacency> {
    let Some(Topology::Distributed(own)) = comm.topology.as_deref() else { return Err(lacks("distributed graph")) };
    Ok(own)
}

fn lacks(kind: &str) -> crate::error::Error {
    error!(ERR_TOPOLOGY, "the communicator has no {kind} topology")
}

/// Writes as many of `values` as the array has room for.
fn write_up_to<T: crate::edge::Value>(array: Array<T>, room: i32, values: impl IntoIterator<Item = T>) -> Result<()> {
    array.write(values.into_iter().take(length("an array's length", room)?))
}

pub fn topo_test(comm: Comm, status: Out<i32>) -> Result<()> {
    status.set(match comm.topology.as_deref() {
        Some(Topology::Cartesian(_)) => abi::CART,
        Some(Topology::Graph(_)) => abi::GRAPH,
        Some(Topology::Distributed(_)) => abi::DIST_GRAPH,
        None => abi::UNDEFINED,
    })
}

pub fn dims_create(nnodes: i32, ndims: i32, dims: Array<i32>) -> Result<()> {
    ensure!(nnodes > 0 && ndims >= 0, ERR_DIMS, "{nnodes} nodes cannot be arranged in {ndims} dimensions");
    let given = dims.read(ndims as usize)?;
    let divide = |rest: i32, &len: &i32| (len > 0 && rest % len == 0).then(|| rest / len);
    let rest = given.iter().filter(|&&len| len != 0).try_fold(nnodes, divide);
    let factors = rest.and_then(|rest| balanced_factors(rest, given.iter().filter(|&&len| len == 0).count(), rest));
    let mut factors =
        factors.ok_or_else(|| error!(ERR_DIMS, "{nnodes} nodes do not fill a grid of {given:?}"))?.into_iter();
    dims.write(given.iter().filter_map(|&len| if len == 0 { factors.next() } else { Some(len) }))
}

pub fn cart_create(
    comm_old: Comm,
    ndims: i32,
    dims: In<i32>,
    periods: In<bool>,
    _reorder: bool,
    comm_cart: Out<CommHandle>,
) -> Result<()> {
    let grid = read_grid(ndims, dims, periods)?;
    create(&comm_old, place_among(&comm_old, grid.size())?.map(|_| 0), Topology::Cartesian(grid), comm_cart)
}

pub fn cart_map(comm: Comm, ndims: i32, dims: In<i32>, periods: In<bool>, newrank: Out<i32>) -> Result<()> {
    newrank.set(place_among(&comm, read_grid(ndims, dims, periods)?.size())?.unwrap_or(abi::UNDEFINED))
}

pub fn cartdim_get(comm: Comm, ndims: Out<i32>) -> Result<()> {
    ndims.set(grid_of(&comm)?.dims.len() as i32)
}

pub fn cart_get(comm: Comm, maxdims: i32, dims: Array<i32>, periods: Array<bool>, coords: Array<i32>) -> Result<()> {
    let grid = grid_of(&comm)?;
    write_up_to(dims, maxdims, grid.dims.iter().copied())?;
    write_up_to(periods, maxdims, grid.periods.iter().copied())?;
    write_up_to(coords, maxdims, grid.coordinates(comm.rank as i32))
}

pub fn cart_rank(comm: Comm, coords: In<i32>, rank: Out<i32>) -> Result<()> {
    let grid = grid_of(&comm)?;
    let coords = coords.read(grid.dims.len())?;
    let found = grid.rank(coords.iter().copied().map(i64::from));
    rank.set(found.ok_or_else(|| error!(ERR_ARG, "{coords:?} lies outside a grid of {:?}", grid.dims))?)
}

fn check_rank(comm: &Comm, rank: i32) -> Result<usize> {
    comm.peer(rank)?.ok_or_else(|| error!(ERR_RANK, "MPI_PROC_NULL has no place in a topology"))
}

pub fn cart_coords(comm: Comm, rank: i32, maxdims: i32, coords: Array<i32>) -> Result<()> {
    write_up_to(coords, maxdims, grid_of(&comm)?.coordinates(check_rank(&comm, rank)? as i32))
}

pub fn cart_shift(comm: Comm, direction: i32, disp: i32, rank_source: Out<i32>, rank_dest: Out<i32>) -> Result<()> {
    let (grid, dimension) = (grid_of(&comm)?, direction as usize);
    ensure!(dimension < grid.dims.len(), ERR_ARG, "the direction is {direction}, in a grid of {:?}", grid.dims);
    let [source, dest] = [-1, 1].map(|way| grid.shifted(comm.rank as i32, dimension, way * i64::from(disp)));
    rank_source.set(source).and(rank_dest.set(dest))
}

pub fn cart_sub(comm: Comm, remain_dims: In<bool>, newcomm: Out<CommHandle>) -> Result<()> {
    let grid = grid_of(&comm)?;
    let (remains, place) = (remain_dims.read(grid.dims.len())?, grid.coordinates(comm.rank as i32));
    // The rank at the corner of this one's part.
    let corner = grid.rank(place.iter().zip(&remains).map(|(&at, &remains)| if remains { 0 } else { at.into() }));
    let (dims, periods) =
        (0..remains.len()).filter(|&at| remains[at]).map(|at| (grid.dims[at], grid.periods[at])).unzip();
    create(&comm, corner.map(|corner| corner as u32), Topology::Cartesian(Grid { dims, periods }), newcomm)
}

pub fn graph_create(
    comm_old: Comm,
    nnodes: i32,
    index: In<i32>,
    edges: In<i32>,
    _reorder: bool,
    comm_graph: Out<CommHandle>,
) -> Result<()> {
    let (place, index) = (place_among(&comm_old, Some(nnodes))?, index.read(nnodes as usize)?);
    ensure!([&[0], &index[..]].concat().is_sorted(), ERR_ARG, "the index must not be negative or decrease");
    let edges = edges.read(index.last().map_or(0, |&end| end as usize))?;
    ensure!(
        edges.iter().all(|edge| (0..nnodes).contains(edge)),
        ERR_ARG,
        "an edge leads to none of the {nnodes} nodes"
    );
    create(&comm_old, place.map(|_| 0), Topology::Graph(Graph { index, edges }), comm_graph)
}

pub fn graph_map(comm: Comm, nnodes: i32, _index: In<i32>, _edges: In<i32>, newrank: Out<i32>) -> Result<()> {
    newrank.set(place_among(&comm, Some(nnodes))?.unwrap_or(abi::UNDEFINED))
}

pub fn graphdims_get(comm: Comm, nnodes: Out<i32>, nedges: Out<i32>) -> Result<()> {
    let graph = graph_of(&comm)?;
    nnodes.set(graph.index.len() as i32).and(nedges.set(graph.edges.len() as i32))
}

pub fn graph_get(comm: Comm, maxindex: i32, maxedges: i32, index: Array<i32>, edges: Array<i32>) -> Result<()> {
    let graph = graph_of(&comm)?;
    write_up_to(index, maxindex, graph.index.iter().copied()).and(write_up_to(
        edges,
        maxedges,
        graph.edges.iter().copied(),
    ))
}

pub fn graph_neighbors_count(comm: Comm, rank: i32, nneighbors: Out<i32>) -> Result<()> {
    nneighbors.set(graph_of(&comm)?.neighbours(rank)?.len() as i32)
}

pub fn graph_neighbors(comm: Comm, rank: i32, maxneighbors: i32, neighbors: Array<i32>) -> Result<()> {
    write_up_to(neighbors, maxneighbors, graph_of(&comm)?.neighbours(rank)?.iter().copied())
}

fn has_weights(weights: Array<i32>) -> bool {
    weights.address() != Address::of(&UNWEIGHTED)
}

fn read_edges(comm: &Comm, count: usize, ranks: In<i32>, weights: In<i32>) -> Result<Vec<[i32; 2]>> {
    ensure!(count == 0 || weights.address() != Address::of(&WEIGHTS_EMPTY), ERR_ARG, "{count} edges need weights");
    let weights = if has_weights(weights) { weights.read(count)? } else { vec![1; count] };
    let edge = |(rank, weight)| {
        length("a weight", weight)?;
        // Programs use MPI_PROC_NULL for the missing neighbours at a border.
        comm.peer(rank).map(|_| [rank, weight])
    };
    ranks.read(count)?.into_iter().zip(weights).map(edge).collect()
}

pub fn dist_graph_create_adjacent(
    comm_old: Comm,
    indegree: i32,
    sources: In<i32>,
    sourceweights: In<i32>,
    outdegree: i32,
    destinations: In<i32>,
    destweights: In<i32>,
    info: InfoHandle,
    _reorder: bool,
    comm_dist_graph: Out<CommHandle>,
) -> Result<()> {
    comm_old.require_intra().and(info.check())?;
    let own = Adjacency {
        sources: read_edges(&comm_old, length("indegree", indegree)?, sources, sourceweights)?,
        destinations: read_edges(&comm_old, length("outdegree", outdegree)?, destinations, destweights)?,
        is_weighted: has_weights(sourceweights) && has_weights(destweights),
    };
    create(&comm_old, Some(0), Topology::Distributed(own), comm_dist_graph)
}

pub fn dist_graph_create(
    comm_old: Comm,
    n: i32,
    sources: In<i32>,
    degrees: In<i32>,
    destinations: In<i32>,
    weights: In<i32>,
    info: InfoHandle,
    _reorder: bool,
    comm_dist_graph: Out<CommHandle>,
) -> Result<()> {
    comm_old.require_intra().and(info.check())?;
    let mut starts = Vec::new();
    for (source, degree) in sources.read(length("n", n)?)?.into_iter().zip(degrees.read(n as usize)?) {
        starts.extend(std::iter::repeat_n(source, length("a degree", degree)?));
    }
    // Both ends of an edge are told of it, as its source, its destination and its weight.
    let mut told = vec![Vec::new(); comm_old.size()];
    for (&from, [to, weight]) in starts.iter().zip(read_edges(&comm_old, starts.len(), destinations, weights)?) {
        told[check_rank(&comm_old, from)?].push([from, to, weight]);
        if to != from {
            told[check_rank(&comm_old, to)?].push([from, to, weight]);
        }
    }
    let counts: Vec<_> = told.iter().map(Vec::len).collect();
    let (edges, _) = block_on(comm_old.group()?.all_to_all_flat(told.concat(), &counts))?;
    let ending_here = |end: usize| {
        edges.iter().filter(|edge| edge[end] == comm_old.rank as i32).map(|edge| [edge[1 - end], edge[2]]).collect()
    };
    let own = Adjacency { sources: ending_here(1), destinations: ending_here(0), is_weighted: has_weights(weights) };
    create(&comm_old, Some(0), Topology::Distributed(own), comm_dist_graph)
}

pub fn dist_graph_neighbors_count(
    comm: Comm,
    indegree: Out<i32>,
    outdegree: Out<i32>,
    weighted: Out<bool>,
) -> Result<()> {
    let own = adjacency_of(&comm)?;
    indegree.set(own.sources.len() as i32).and(outdegree.set(own.destinations.len() as i32))?;
    weighted.set(own.is_weighted)
}

pub fn dist_graph_neighbors(
    comm: Comm,
    maxindegree: i32,
    sources: Array<i32>,
    sourceweights: Array<i32>,
    maxoutdegree: i32,
    destinations: Array<i32>,
    destweights: Array<i32>,
) -> Result<()> {
    let own = adjacency_of(&comm)?;
    let sides = [
        (&own.sources, maxindegree, sources, sourceweights),
        (&own.destinations, maxoutdegree, destinations, destweights),
    ];
    for (edges, room, ranks, weights) in sides {
        write_up_to(ranks, room, edges.iter().map(|edge| edge[0]))?;
        if own.is_weighted && has_weights(weights) && weights.address() != Address::of(&WEIGHTS_EMPTY) {
            write_up_to(weights, room, edges.iter().map(|edge| edge[1]))?;
        }
    }
    Ok(())
}

pub fn neighbor_allgather(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcount: Count,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    with_neighbours(form, comm, Repeated(sendbuf, sendcount, sendtype), Regular(recvbuf, recvcount, recvtype))
}

pub fn neighbor_allgatherv(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcounts: In<Count>,
    displs: In<Displacement>,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    with_neighbours(form, comm, Repeated(sendbuf, sendcount, sendtype), Varying(recvbuf, recvcounts, displs, recvtype))
}

pub fn neighbor_alltoall(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcount: Count,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    with_neighbours(form, comm, Regular(sendbuf, sendcount, sendtype), Regular(recvbuf, recvcount, recvtype))
}

pub fn neighbor_alltoallv(
    sendbuf: ConstAddress,
    sendcounts: In<Count>,
    sdispls: In<Displacement>,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcounts: In<Count>,
    rdispls: In<Displacement>,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    let send = Varying(sendbuf, sendcounts, sdispls, sendtype);
    with_neighbours(form, comm, send, Varying(recvbuf, recvcounts, rdispls, recvtype))
}

pub fn neighbor_alltoallw(
    sendbuf: ConstAddress,
    sendcounts: In<Count>,
    sdispls: In<Aint>,
    sendtypes: In<TypeHandle>,
    recvbuf: Address,
    recvcounts: In<Count>,
    rdispls: In<Aint>,
    recvtypes: In<TypeHandle>,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    let send = Typed(sendbuf, sendcounts, sdispls, sendtypes);
    with_neighbours(form, comm, send, Typed(recvbuf, recvcounts, rdispls, recvtypes))
}
