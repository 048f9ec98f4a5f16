//! Language bindings: Fortran's numbers and handles, and what MPICH's bindings need of their library.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::collectives::create_operator;
use crate::abi::{self, Status};
use crate::datatype::{Contents, Datatype, TypeHandle};
use crate::edge::{
    Address, Combiner, F08Status, FortranStatus, Handler, In, Language, Out, StatefulHandlerFunction,
    StatefulUserFunction, proxies,
};
use crate::error::Result;
use crate::lock;
use crate::objects::attribute::Keyval;
use crate::objects::errhandler::{self, ErrhandlerHandle, Scope};
use crate::objects::file::FileHandle;
use crate::objects::handle::Handle;
use crate::objects::op::OpHandle;
use crate::objects::request::RequestHandle;

/// GNU Fortran's kinds, each with its decimal digits and its decimal exponent range, and as a real and a complex.
const FLOATS: [(i32, i32, [i32; 2]); 4] = [
    (6, 37, [abi::REAL4, abi::COMPLEX8]),
    (15, 307, [abi::REAL8, abi::COMPLEX16]),
    (18, 4931, [abi::LONG_DOUBLE, abi::C_LONG_DOUBLE_COMPLEX]),
    (33, 4931, [abi::REAL16, abi::COMPLEX32]),
];
/// Each with its decimal range.
const INTEGERS: [(i32, i32); 4] = [(2, abi::INTEGER1), (4, abi::INTEGER2), (9, abi::INTEGER4), (18, abi::INTEGER8)];

/// A datatype that counts as predefined, is laid out as `model`, and is the same whenever it is asked for.
fn parameterized(combiner: i32, arguments: &[i32], model: Option<i32>) -> Result<TypeHandle> {
    static MADE: Mutex<BTreeMap<(i32, Vec<i32>), TypeHandle>> = Mutex::new(BTreeMap::new());
    let model = model.filter(|_| arguments.iter().any(|&argument| argument != abi::UNDEFINED));
    let model =
        model.ok_or_else(|| error!(ERR_ARG, "Fortran has no kind with the precision or range {arguments:?}"))?;
    let (mut made, key) = (lock(&MADE), (combiner, arguments.to_vec()));
    if let Some(&handle) = made.get(&key) {
        return Ok(handle);
    }
    let contents =
        Contents { combiner, integers: arguments.iter().copied().map(i64::from).collect(), ..Contents::default() };
    let handle = Handle::register(Datatype::new(TypeHandle::new(model).get()?.shape.clone(), contents.into()))?;
    let datatype = handle.get()?;
    datatype.commit();
    made.insert(key, *datatype.permanent.get_or_init(|| handle));
    Ok(handle)
}

fn float_kind(p: i32, r: i32) -> Option<[i32; 2]> {
    FLOATS.into_iter().find(|kind| p <= kind.0 && r <= kind.1).map(|kind| kind.2)
}

pub fn type_create_f90_real(p: i32, r: i32, newtype: Out<TypeHandle>) -> Result<()> {
    newtype.set(parameterized(abi::COMBINER_F90_REAL, &[p, r], float_kind(p, r).map(|kind| kind[0]))?)
}

pub fn type_create_f90_complex(p: i32, r: i32, newtype: Out<TypeHandle>) -> Result<()> {
    newtype.set(parameterized(abi::COMBINER_F90_COMPLEX, &[p, r], float_kind(p, r).map(|kind| kind[1]))?)
}

pub fn type_create_f90_integer(r: i32, newtype: Out<TypeHandle>) -> Result<()> {
    let model = INTEGERS.into_iter().find(|kind| r <= kind.0).map(|kind| kind.1);
    newtype.set(parameterized(abi::COMBINER_F90_INTEGER, &[r], model)?)
}

pub fn type_match_size(typeclass: i32, size: i32, datatype: Out<TypeHandle>) -> Result<()> {
    let candidates: &[i32] = match typeclass {
        abi::TYPECLASS_INTEGER => &INTEGERS.map(|kind| kind.1),
        abi::TYPECLASS_REAL => &[abi::REAL4, abi::REAL8, abi::REAL16],
        abi::TYPECLASS_COMPLEX => &[abi::COMPLEX8, abi::COMPLEX16, abi::COMPLEX32],
        _ => &[],
    };
    let fits = |handle: &TypeHandle| handle.get().is_ok_and(|it| it.shape.size() == size as u64);
    let found = candidates.iter().copied().map(Handle::new).find(fits);
    datatype.set(found.ok_or_else(|| error!(ERR_ARG, "no datatype of the class {typeclass} has {size} bytes"))?)
}

pub fn status_c2f(c_status: In<Status>, f_status: Out<FortranStatus>) -> Result<()> {
    f_status.set(c_status.at(0)?.get())
}

pub fn status_f2c(f_status: In<FortranStatus>, c_status: Out<Status>) -> Result<()> {
    c_status.set(f_status.at(0)?.get())
}

pub fn status_c2f08(c_status: In<Status>, f08_status: Out<F08Status>) -> Result<()> {
    status_c2f(c_status, f08_status)
}

pub fn status_f082c(f08_status: In<F08Status>, c_status: Out<Status>) -> Result<()> {
    status_f2c(f08_status, c_status)
}

pub fn status_f082f(f08_status: In<F08Status>, f_status: Out<FortranStatus>) -> Result<()> {
    status_c2f(f08_status, f_status)
}

pub fn status_f2f08(f_status: In<FortranStatus>, f08_status: Out<F08Status>) -> Result<()> {
    status_f2c(f_status, f08_status)
}

pub fn file_toint(file: FileHandle) -> i32 {
    file_c2f(file)
}

pub fn file_fromint(file: i32) -> FileHandle {
    file_f2c(file)
}

pub fn file_c2f(file: FileHandle) -> i32 {
    file.to_int().0
}

pub fn file_f2c(file: i32) -> FileHandle {
    FileHandle::from_int(file)
}

pub fn mpii_keyval_set_proxy(keyval: i32, copy_proxy: Address, delete_proxy: Address) -> Result<()> {
    lock(&Handle::<Keyval>::new(keyval).get()?.callbacks).proxies = Some(proxies(copy_proxy, delete_proxy)?);
    Ok(())
}

pub fn mpii_grequest_set_lang_f77(request: RequestHandle) -> Result<()> {
    request.generalized().map(|request| request.set_language(Language::Fortran))
}

/// MPICH 5's bindings make Fortran's operators so. The few bytes of `state` are never freed, here or in the next two.
pub fn mpix_op_create_x(
    function: StatefulUserFunction,
    _destructor: Address,
    commute: bool,
    state: Address,
    op: Out<OpHandle>,
) -> Result<()> {
    create_operator(Combiner::Stateful(function, state), commute, op)
}

pub fn mpix_comm_create_errhandler_x(
    function: StatefulHandlerFunction,
    _destructor: Address,
    state: Address,
    errhandler: Out<ErrhandlerHandle>,
) -> Result<()> {
    errhandler.set(errhandler::create(Handler::Stateful(function, state), Scope::Communicator)?)
}

pub fn mpix_file_create_errhandler_x(
    function: StatefulHandlerFunction,
    _destructor: Address,
    state: Address,
    errhandler: Out<ErrhandlerHandle>,
) -> Result<()> {
    errhandler.set(errhandler::create(Handler::Stateful(function, state), Scope::File)?)
}
