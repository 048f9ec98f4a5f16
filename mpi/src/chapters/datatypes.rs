//! Datatypes.

use super::{count_of, length};
use crate::abi::{self, Status};
use crate::datatype::arrays::{self, Selection};
use crate::datatype::{Contents, Datatype, Shape, Type, TypeHandle};
use crate::edge::{Address, Aint, Array, Buffer, ConstAddress, Count, Counts, Extent, In, InOut, LargeCount, Out};
use crate::error::Result;
use crate::objects::comm::Comm;
use crate::objects::handle::Handle;

/// Some of a constructor's arguments, by their type in C.
enum Given<'a> {
    Ints(&'a [i32]),
    Counts(&'a [i64]),
    Extents(&'a [i64]),
}

fn publish(
    out: Out<TypeHandle>,
    shape: Shape,
    combiner: i32,
    given: &[Given<'_>],
    datatypes: Vec<Type>,
    form: Counts,
) -> Result<()> {
    let mut contents = Contents { combiner, datatypes, ..Contents::default() };
    for given in given {
        match (given, form) {
            (Given::Ints(values), _) => contents.integers.extend(values.iter().copied().map(i64::from)),
            (Given::Counts(values), Counts::Small) => contents.integers.extend(*values),
            (Given::Extents(values), Counts::Small) => contents.addresses.extend(*values),
            (Given::Counts(values) | Given::Extents(values), Counts::Large) => contents.large_counts.extend(*values),
        }
    }
    out.set(Handle::register(Datatype::new(shape, contents.into()))?)
}

pub fn type_contiguous(count: Count, oldtype: Type, newtype: Out<TypeHandle>, form: Counts) -> Result<()> {
    let shape = oldtype.shape.vector(1, count, 0)?;
    publish(newtype, shape, abi::COMBINER_CONTIGUOUS, &[Given::Counts(&[count])], vec![oldtype], form)
}

pub fn type_vector(
    count: Count,
    blocklength: Count,
    stride: Count,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    let shape = oldtype.shape.vector(count, blocklength, oldtype.shape.extents(stride)?)?;
    publish(newtype, shape, abi::COMBINER_VECTOR, &[Given::Counts(&[count, blocklength, stride])], vec![oldtype], form)
}

pub fn type_create_hvector(
    count: Count,
    blocklength: Count,
    stride: Extent,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    let given = [Given::Counts(&[count, blocklength]), Given::Extents(&[stride])];
    publish(
        newtype,
        oldtype.shape.vector(count, blocklength, stride)?,
        abi::COMBINER_HVECTOR,
        &given,
        vec![oldtype],
        form,
    )
}

/// The four indexed constructors. `lengths` has one for each block, or one for all.
fn indexed(
    combiner: i32,
    count: i64,
    lengths: &[i64],
    displacements: In<i64>,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    let (displacements, old) = (displacements.read(count_of(count)?)?, &oldtype.shape);
    let is_in_bytes = matches!(combiner, abi::COMBINER_HINDEXED | abi::COMBINER_HINDEXED_BLOCK);
    let mut shape = Shape::default();
    for (&at, &len) in displacements.iter().zip(lengths.iter().cycle()) {
        shape.add_block(if is_in_bytes { at } else { old.extents(at)? }, len, old)?;
    }
    let last = if is_in_bytes { Given::Extents(&displacements) } else { Given::Counts(&displacements) };
    publish(newtype, shape, combiner, &[Given::Counts(&[count]), Given::Counts(lengths), last], vec![oldtype], form)
}

pub fn type_indexed(
    count: Count,
    blocklengths: In<Count>,
    displacements: In<Count>,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    indexed(abi::COMBINER_INDEXED, count, &blocklengths.read(count_of(count)?)?, displacements, oldtype, newtype, form)
}

pub fn type_create_hindexed(
    count: Count,
    blocklengths: In<Count>,
    displacements: In<Extent>,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    indexed(abi::COMBINER_HINDEXED, count, &blocklengths.read(count_of(count)?)?, displacements, oldtype, newtype, form)
}

pub fn type_create_indexed_block(
    count: Count,
    blocklength: Count,
    displacements: In<Count>,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    indexed(abi::COMBINER_INDEXED_BLOCK, count, &[blocklength], displacements, oldtype, newtype, form)
}

pub fn type_create_hindexed_block(
    count: Count,
    blocklength: Count,
    displacements: In<Extent>,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    indexed(abi::COMBINER_HINDEXED_BLOCK, count, &[blocklength], displacements, oldtype, newtype, form)
}

pub fn type_create_struct(
    count: Count,
    blocklengths: In<Count>,
    displacements: In<Extent>,
    types: In<TypeHandle>,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    let len = count_of(count)?;
    let (lengths, displacements) = (blocklengths.read(len)?, displacements.read(len)?);
    let types = types.read(len)?.into_iter().map(Handle::get).collect::<Result<Vec<_>>>()?;
    let mut shape = Shape::default();
    (0..len).try_for_each(|field| shape.add_block(displacements[field], lengths[field], &types[field].shape))?;
    let given = [Given::Counts(&[count]), Given::Counts(&lengths), Given::Extents(&displacements)];
    publish(newtype, shape.padded(), abi::COMBINER_STRUCT, &given, types, form)
}

pub fn type_create_subarray(
    ndims: i32,
    sizes: In<Count>,
    subsizes: In<Count>,
    starts: In<Count>,
    order: i32,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    let len = length("ndims", ndims)?;
    let (sizes, subsizes, starts) = (sizes.read(len)?, subsizes.read(len)?, starts.read(len)?);
    let dimensions = (0..len).map(|at| Selection::range(sizes[at], starts[at], subsizes[at])).collect::<Result<_>>()?;
    let given = [Given::Ints(&[ndims]), Given::Counts(&[sizes, subsizes, starts].concat()), Given::Ints(&[order])];
    publish(
        newtype,
        arrays::select(dimensions, order, &oldtype.shape)?,
        abi::COMBINER_SUBARRAY,
        &given,
        vec![oldtype],
        form,
    )
}

pub fn type_create_darray(
    size: i32,
    rank: i32,
    ndims: i32,
    gsizes: In<Count>,
    distribs: In<i32>,
    dargs: In<i32>,
    psizes: In<i32>,
    order: i32,
    oldtype: Type,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    let len = length("ndims", ndims)?;
    let (gsizes, distribs, dargs) = (gsizes.read(len)?, distribs.read(len)?, dargs.read(len)?);
    let grid = crate::objects::topology::Grid { dims: psizes.read(len)?, periods: Vec::new() };
    let is_whole = grid.dims.iter().all(|&len| len > 0) && grid.size() == Some(size);
    ensure!(is_whole, ERR_ARG, "a grid of {:?} processes does not have {size}", grid.dims);
    ensure!((0..size).contains(&rank), ERR_RANK, "the rank is {rank}, but there are {size} processes");
    let place = grid.coordinates(rank);
    let dealt =
        |at: usize| Selection::dealt(gsizes[at], distribs[at], dargs[at], place[at].into(), grid.dims[at].into());
    let shape = arrays::select((0..len).map(dealt).collect::<Result<_>>()?, order, &oldtype.shape)?;
    let rest = [distribs, dargs, grid.dims, vec![order]].concat();
    let given = [Given::Ints(&[size, rank, ndims]), Given::Counts(&gsizes), Given::Ints(&rest)];
    publish(newtype, shape, abi::COMBINER_DARRAY, &given, vec![oldtype], form)
}

pub fn type_create_resized(
    oldtype: Type,
    lb: Extent,
    extent: Extent,
    newtype: Out<TypeHandle>,
    form: Counts,
) -> Result<()> {
    let shape = oldtype.shape.resized(lb, extent)?;
    publish(newtype, shape, abi::COMBINER_RESIZED, &[Given::Extents(&[lb, extent])], vec![oldtype], form)
}

pub fn type_dup(oldtype: TypeHandle, newtype: Out<TypeHandle>) -> Result<()> {
    let old = oldtype.get()?;
    publish(newtype, old.shape.clone(), abi::COMBINER_DUP, &[], vec![old.clone()], Counts::Small)?;
    let new = newtype.get().get()?;
    if old.is_committed() {
        new.commit();
    }
    old.attributes.copy(oldtype.0, &new.attributes).inspect_err(|_| _ = type_free(newtype))
}

pub fn type_commit(datatype: InOut<TypeHandle>) -> Result<()> {
    datatype.get().get().map(|datatype| datatype.commit())
}

pub fn type_free(datatype: InOut<TypeHandle>) -> Result<()> {
    let (handle, freed) = (datatype.get(), datatype.get().get()?);
    ensure!(freed.permanent.get().is_none(), ERR_TYPE, "a predefined datatype cannot be freed");
    freed.attributes.delete_all(handle.0)?;
    datatype.set(handle.free()?)
}

pub fn get_address(location: ConstAddress, address: Out<Aint>) -> Result<()> {
    address.set(location.0 as i64)
}

pub fn aint_add(base: Aint, disp: Aint) -> Aint {
    base.wrapping_add(disp)
}

pub fn aint_diff(addr1: Aint, addr2: Aint) -> Aint {
    addr1.wrapping_sub(addr2)
}

pub fn type_size(datatype: Type, size: Out<Count>) -> Result<()> {
    size.set(datatype.shape.size() as i64)
}

pub fn type_size_x(datatype: Type, size: Out<LargeCount>) -> Result<()> {
    type_size(datatype, size)
}

pub fn type_get_extent(datatype: Type, lb: Out<Extent>, extent: Out<Extent>) -> Result<()> {
    lb.set(datatype.shape.bounds().start).and(extent.set(datatype.shape.extent()))
}

pub fn type_get_extent_x(datatype: Type, lb: Out<LargeCount>, extent: Out<LargeCount>) -> Result<()> {
    type_get_extent(datatype, lb, extent)
}

pub fn type_get_true_extent(datatype: Type, true_lb: Out<Extent>, true_extent: Out<Extent>) -> Result<()> {
    let bounds = datatype.shape.true_bounds();
    true_lb.set(bounds.start).and(true_extent.set(bounds.end - bounds.start))
}

pub fn type_get_true_extent_x(datatype: Type, true_lb: Out<LargeCount>, true_extent: Out<LargeCount>) -> Result<()> {
    type_get_true_extent(datatype, true_lb, true_extent)
}

pub fn get_elements(status: In<Status>, datatype: Type, count: Out<Count>) -> Result<()> {
    let elements = datatype.shape.signature().elements_in(status.at(0)?.get().bytes());
    count.set(elements.map_or(abi::UNDEFINED.into(), |elements| elements as i64))
}

pub fn get_elements_x(status: In<Status>, datatype: Type, count: Out<LargeCount>) -> Result<()> {
    get_elements(status, datatype, count)
}

fn require_small(contents: &Contents) -> Result<()> {
    ensure!(
        contents.large_counts.is_empty(),
        ERR_TYPE,
        "a large-count call has made the datatype, so it needs one to decode it"
    );
    Ok(())
}

pub fn type_get_envelope(
    datatype: Type,
    num_integers: Out<i32>,
    num_addresses: Out<i32>,
    num_datatypes: Out<i32>,
    combiner: Out<i32>,
) -> Result<()> {
    let contents = &datatype.contents;
    require_small(contents)?;
    num_integers.set(contents.integers.len() as i32)?;
    num_addresses.set(contents.addresses.len() as i32)?;
    num_datatypes.set(contents.datatypes.len() as i32).and(combiner.set(contents.combiner))
}

pub fn type_get_envelope_c(
    datatype: Type,
    num_integers: Out<LargeCount>,
    num_addresses: Out<LargeCount>,
    num_large_counts: Out<LargeCount>,
    num_datatypes: Out<LargeCount>,
    combiner: Out<i32>,
) -> Result<()> {
    let contents = &datatype.contents;
    num_integers.set(contents.integers.len() as i64)?;
    num_addresses.set(contents.addresses.len() as i64)?;
    num_large_counts.set(contents.large_counts.len() as i64)?;
    num_datatypes.set(contents.datatypes.len() as i64).and(combiner.set(contents.combiner))
}

pub fn type_get_contents(
    datatype: Type,
    max_integers: i32,
    max_addresses: i32,
    max_datatypes: i32,
    integers: Array<i32>,
    addresses: Array<Aint>,
    datatypes: Array<TypeHandle>,
) -> Result<()> {
    require_small(&datatype.contents)?;
    let [most_integers, most_addresses, most_datatypes] = [max_integers, max_addresses, max_datatypes].map(i64::from);
    type_get_contents_c(
        datatype,
        most_integers,
        most_addresses,
        0,
        most_datatypes,
        integers,
        addresses,
        addresses,
        datatypes,
    )
}

pub fn type_get_contents_c(
    datatype: Type,
    max_integers: LargeCount,
    max_addresses: LargeCount,
    max_large_counts: LargeCount,
    max_datatypes: LargeCount,
    integers: Array<i32>,
    addresses: Array<Aint>,
    large_counts: Array<LargeCount>,
    datatypes: Array<TypeHandle>,
) -> Result<()> {
    let all = &datatype.contents;
    ensure!(all.combiner != abi::COMBINER_NAMED, ERR_TYPE, "a named datatype has no contents");
    let needed = [all.integers.len(), all.addresses.len(), all.large_counts.len(), all.datatypes.len()];
    let fits = needed
        .iter()
        .zip([max_integers, max_addresses, max_large_counts, max_datatypes])
        .all(|it| *it.0 as i64 <= it.1);
    ensure!(fits, ERR_ARG, "an array is shorter than MPI_Type_get_envelope says that it must be");
    integers.write(all.integers.iter().map(|&integer| integer as i32))?;
    addresses.write(all.addresses.iter().copied())?;
    large_counts.write(all.large_counts.iter().copied())?;
    datatypes.write(all.datatypes.iter().map(|datatype| datatype.give_out()).collect::<Result<Vec<_>>>()?)
}

/// The next `len` of a buffer's `size` packed bytes. It moves `position` past them.
fn next_packed(base: Address, size: i64, position: InOut<i64>, len: usize) -> Result<Buffer> {
    let (start, size) = (length("position", position.get())?, length("the buffer's size", size)?);
    ensure!(start + len <= size, ERR_TRUNCATE, "{len} bytes at position {start} do not lie within a buffer of {size}");
    let packed = Buffer::of_bytes(base, start as i64, len)?;
    position.set((start + len) as i64).map(|()| packed)
}

pub fn pack(
    inbuf: ConstAddress,
    incount: Count,
    datatype: Type,
    outbuf: Address,
    outsize: Count,
    position: InOut<Count>,
    _comm: Comm,
) -> Result<()> {
    let data = Buffer::new(inbuf, incount, datatype)?;
    data.pack(next_packed(outbuf, outsize, position, data.len())?.room()?.bytes_mut());
    Ok(())
}

pub fn unpack(
    inbuf: ConstAddress,
    insize: Count,
    position: InOut<Count>,
    outbuf: Address,
    outcount: Count,
    datatype: Type,
    _comm: Comm,
) -> Result<()> {
    let data = Buffer::new(outbuf, outcount, datatype)?;
    data.unpack(next_packed(inbuf, insize, position, data.len())?.outgoing()?.bytes());
    Ok(())
}

pub fn pack_size(incount: Count, datatype: Type, _comm: Comm, size: Out<Count>) -> Result<()> {
    size.set((count_of(incount)? as i64).checked_mul(datatype.shape.size() as i64).unwrap_or(abi::UNDEFINED.into()))
}
