//! The exported functions and their prototypes. `src/chapters/mod.rs` gives the rules.

use quote::ToTokens;

use crate::Sources;
use crate::parameters::{Counts, c_type, raw_type};

/// A function as C sees it.
struct Export {
    name: String,
    /// Each with its name and C type.
    parameters: Vec<(String, String)>,
    /// The C type of a result that is no error code.
    value: Option<String>,
    /// A Rust expression.
    body: String,
}

impl Export {
    /// The object whose error handler hears of a failure.
    fn subject(&self) -> String {
        let first = |c: &str| self.parameters.iter().find(|it| it.1 == c).map(|it| &it.0);
        match (first("MPI_Comm"), first("MPI_File")) {
            (Some(comm), _) => format!("Subject::Comm({comm})"),
            (_, Some(file)) => format!("Subject::File({file})"),
            _ if self.name.starts_with("MPI_File_") => "Subject::File(0)".into(),
            _ if self.name.starts_with("MPI_T_") => "Subject::Tool".into(),
            _ => "Subject::Nothing".into(),
        }
    }

    fn write(&self, out: &mut Sources) {
        let Export { name, parameters, value, body } = self;
        let list =
            |each: &dyn Fn(&(String, String)) -> String| parameters.iter().map(each).collect::<Vec<_>>().join(", ");
        let (declared, passed) = (list(&|(name, c)| format!("{name}: {}", raw_type(c))), list(&|it| it.0.clone()));
        let result = value.as_deref().unwrap_or("int");
        let raw_result = raw_type(result);
        let call = match value {
            Some(_) => format!("infallible(|| Ok({body}))"),
            None => format!("call({name:?}, {}, &mut || {body})", self.subject()),
        };
        // One body for both names, which a profiling tool's own `MPI_` function cannot come between.
        out.rust += &format!("unsafe fn run_{name}({declared}) -> {raw_result} {{ unsafe {{ {call} }} }}\n");
        for prefix in if name.starts_with("MPII_") { &[""][..] } else { &["", "P"] } {
            out.rust += &format!(
                "#[unsafe(no_mangle)] unsafe extern \"C\" fn {prefix}{name}({declared}) -> {raw_result} \
                 {{ unsafe {{ run_{name}({passed}) }} }}\n"
            );
            let types = if parameters.is_empty() { "void".into() } else { list(&|it| it.1.clone()) };
            let more = if name == "MPI_Pcontrol" { ", ..." } else { "" };
            // The rest are MPICH's own, and are there for programs that were built with its header.
            if name.starts_with("MPI_") {
                out.c += &format!("{result} {prefix}{name}({types}{more});\n");
            }
        }
    }
}

/// One of the ways to call an operation.
#[derive(Clone, Copy)]
enum Variant {
    Only,
    Blocking,
    BlockingWithStatus,
    Immediate,
    Persistent,
    PersistentWithInfo,
}

impl Variant {
    /// Those of a function whose last parameter has this type.
    fn all_for(last: Option<&str>) -> &'static [Variant] {
        match last {
            Some("CollectiveForm") => &[Variant::Blocking, Variant::Immediate, Variant::PersistentWithInfo],
            Some("SendForm") => &[Variant::Blocking, Variant::Immediate, Variant::Persistent],
            Some("RecvForm") => &[Variant::BlockingWithStatus, Variant::Immediate, Variant::Persistent],
            Some("StatusForm") => &[Variant::BlockingWithStatus, Variant::Immediate],
            _ => &[Variant::Only],
        }
    }

    fn name(self, function: &str) -> String {
        let name = match (self, function.strip_prefix("file_")) {
            (Variant::Immediate, Some(access)) => format!("file_i{access}"),
            (Variant::Immediate, None) => format!("i{function}"),
            (Variant::Persistent | Variant::PersistentWithInfo, _) => format!("{function}_init"),
            _ => function.into(),
        };
        let (prefix, rest) =
            name.split_once('_').filter(|it| matches!(it.0, "mpii" | "mpix")).unwrap_or(("mpi", &name));
        format!("{}_{}{}", prefix.to_uppercase(), rest[..1].to_uppercase(), &rest[1..])
    }

    /// The parameters that take the place of the form, and how it is made of them.
    fn form(self) -> (&'static [(&'static str, &'static str)], String) {
        const REQUEST: (&str, &str) = ("request", "MPI_Request*");
        match self {
            Variant::Only => (&[], String::new()),
            Variant::Blocking => (&[], "Form::Blocking(StatusOut::IGNORE)".into()),
            Variant::BlockingWithStatus => {
                (&[("status", "MPI_Status*")], format!("Form::Blocking({})", argument("status")))
            }
            Variant::Immediate => (&[REQUEST], format!("Form::Immediate({})", argument("request"))),
            Variant::Persistent => (&[REQUEST], format!("Form::Persistent({})", argument("request"))),
            Variant::PersistentWithInfo => (&[("info", "MPI_Info"), REQUEST], Variant::Persistent.form().1),
        }
    }
}

fn argument(name: &str) -> String {
    format!("Argument::from_c({name}, {name:?})?")
}

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string().replace(' ', "")
}

pub fn write_chapter(out: &mut Sources, module: &str, file: &syn::File) {
    for item in &file.items {
        let syn::Item::Fn(syn::ItemFn { vis: syn::Visibility::Public(_), sig, .. }) = item else { continue };
        let parameter = |input: &syn::FnArg| match input {
            syn::FnArg::Typed(typed) => (text(&typed.pat), text(&typed.ty)),
            syn::FnArg::Receiver(_) => unreachable!("it is no method"),
        };
        let parameters: Vec<_> = sig.inputs.iter().map(parameter).collect();
        let is_plain = |rust: &str| !rust.ends_with("Form") && rust != "Counts";
        let grows = |rust: &String| is_plain(rust) && c_type(rust, Counts::Small) != c_type(rust, Counts::Large);
        let has_large_form = parameters.iter().any(|it| grows(&it.1));
        let result = text(&sig.output);
        let value = result.strip_prefix("->").filter(|it| *it != "Result<()>").map(|it| c_type(it, Counts::Small));
        for counts in [Counts::Small].into_iter().chain(has_large_form.then_some(Counts::Large)) {
            for variant in Variant::all_for(parameters.last().map(|it| &*it.1)) {
                let (extra, form) = variant.form();
                let pass = |(name, rust): &(String, String)| match &**rust {
                    "Counts" => if counts == Counts::Small { "Counts::Small" } else { "Counts::Large" }.into(),
                    _ if is_plain(rust) => argument(name),
                    _ => form.clone(),
                };
                let arguments = parameters.iter().map(pass).collect::<Vec<_>>().join(", ");
                let plain =
                    parameters.iter().filter(|it| is_plain(&it.1)).map(|it| (it.0.clone(), c_type(&it.1, counts)));
                let export = Export {
                    name: variant.name(&sig.ident.to_string()) + if counts == Counts::Large { "_c" } else { "" },
                    parameters: plain.chain(extra.iter().map(|&(name, c)| (name.into(), c.into()))).collect(),
                    value: value.clone(),
                    body: format!(
                        "chapters::{module}::{}({arguments}){}",
                        sig.ident,
                        value.as_ref().map_or("", |_| ".into()")
                    ),
                };
                export.write(out);
            }
        }
    }
}

/// `line` is a name and its parameters' C types, such as `MPI_Win_fence(int, MPI_Win)`.
pub fn write_unsupported(out: &mut Sources, line: &str) {
    let (name, types) =
        line.trim_end_matches(')').split_once('(').unwrap_or_else(|| panic!("{line:?} is no prototype"));
    let parameters =
        types.split(", ").filter(|it| !it.is_empty()).enumerate().map(|(at, c)| (format!("p{at}"), c.into()));
    Export { name: name.into(), parameters: parameters.collect(), value: None, body: "unsupported()".into() }
        .write(out);
}

/// Most handles are the same `int` in C, in Fortran and as a number, so their conversions change nothing.
pub fn write_conversions(out: &mut Sources) {
    for kind in ["Comm", "Errhandler", "Group", "Info", "Message", "Op", "Request", "Session", "Type", "Win"] {
        for way in ["c2f", "f2c", "toint", "fromint"] {
            let (name, parameters) = (format!("MPI_{kind}_{way}"), vec![("handle".into(), "int".into())]);
            Export { name, parameters, value: Some("int".into()), body: "handle".into() }.write(out);
        }
    }
}
