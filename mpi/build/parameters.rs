//! What each type in a chapter's signatures stands for in C.

/// Whether a function is the large-count form, whose name ends in `_c`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counts {
    Small,
    Large,
}

/// The C type of a parameter whose Rust type is written `rust`, without spaces.
pub fn c_type(rust: &str, counts: Counts) -> String {
    if let Some((wrapper, inner)) = rust.strip_suffix('>').and_then(|rest| rest.split_once('<')) {
        return match (wrapper, inner) {
            // The standard declares a pointer to a pointer so, to spare its callers a cast.
            ("Out", "Address") => "void*".into(),
            ("Array", "[i32;3]") => "int(*)[3]".into(),
            ("In", _) => format!("const {}*", c_type(inner, counts)),
            ("Out" | "InOut" | "Array", _) => format!("{}*", c_type(inner, counts)),
            _ => panic!("build/parameters.rs has no C type for {rust}"),
        };
    }
    let by_counts = |small, large| if counts == Counts::Small { small } else { large };
    let name = match rust.trim_end_matches("Handle") {
        "i32" | "bool" | "SmallCount" => "int",
        "f64" => "double",
        "Count" => by_counts("int", "MPI_Count"),
        "Displacement" => by_counts("int", "MPI_Aint"),
        "Extent" => by_counts("MPI_Aint", "MPI_Count"),
        "LargeCount" => "MPI_Count",
        "Address" | "StatefulUserFunction" | "StatefulHandlerFunction" => "void*",
        "ConstAddress" => "const void*",
        "String" | "PathBuf" => "const char*",
        "OutText" => "char*",
        "Arguments" => "char**",
        "ArgumentsPointer" => "char***",
        "Type" => "MPI_Datatype",
        "StatusOut" | "Statuses" => "MPI_Status*",
        "F08Status" => "MPI_F08_status",
        "FortranStatus" => "MPI_Fint",
        "CopyFunction" => "MPI_Copy_function*",
        "DeleteFunction" => "MPI_Delete_function*",
        "CommHandlerFunction" => "MPI_Comm_errhandler_function*",
        "FileHandlerFunction" => "MPI_File_errhandler_function*",
        "UserFunction" => "MPI_User_function*",
        "LargeUserFunction" => "MPI_User_function_c*",
        "QueryFunction" => "MPI_Grequest_query_function*",
        "FreeFunction" => "MPI_Grequest_free_function*",
        "CancelFunction" => "MPI_Grequest_cancel_function*",
        same @ ("Aint" | "Offset" | "Comm" | "Group" | "Info" | "Op" | "Errhandler" | "File" | "Request"
        | "Message" | "Status") => return format!("MPI_{same}"),
        _ => panic!("build/parameters.rs has no C type for {rust}"),
    };
    name.into()
}

/// The Rust type that is passed as the C type `c` is. Of a pointer's target, only whether it is an `int` matters.
pub fn raw_type(c: &str) -> &'static str {
    match c.trim_start_matches("const ") {
        "int*" => "*mut i32",
        pointer if pointer.contains('*') => "*mut u8",
        "MPI_File" => "usize",
        "MPI_Aint" | "MPI_Count" | "MPI_Offset" => "i64",
        "double" => "f64",
        _ => "i32",
    }
}
