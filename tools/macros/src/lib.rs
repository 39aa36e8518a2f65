//! The `#[tool]` attribute. Use it through `oncely-engine` or `oncely-tools`.

use proc_macro::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, Expr, FnArg, ItemFn, Lit, Meta, Pat, Path, Type, parse_macro_input, parse_quote};

/// Turns an async function into one of the same name that makes a tool.
///
/// Its doc comment is the description. Its parameters, with their own doc comments, are the arguments, except for one
/// of type `Call`. It returns a `Result<impl Into<Output>, ToolError>`.
///
/// | Option | Meaning |
/// |---|---|
/// | none | Opaque: after a crash the call is in doubt |
/// | `read_only` | It changes nothing |
/// | `keyed = DURATION` | Its target ignores a repeat of `Call::key` for this long |
/// | `lookup = FUNCTION` | That function, with the same parameters, gives the result if the call took effect |
/// | `stepwise` | All its effects are in `Call::step`s |
/// | `independent` | It may run alongside other independent calls |
/// | `timeout = DURATION` | In place of 30 seconds |
/// | `crate = PATH` | Where `oncely-tools` is, if not at `oncely_engine::tools` |
#[proc_macro_attribute]
pub fn tool(options: TokenStream, function: TokenStream) -> TokenStream {
    let (mut tools, mut lookup, mut settings): (Path, Option<Path>, _) =
        (parse_quote!(::oncely_engine::tools), None, Vec::new());
    let mut classes = 0;
    let parser = syn::meta::parser(|option| {
        let name = option.path.to_token_stream().to_string();
        classes += usize::from(["read_only", "keyed", "lookup", "stepwise"].contains(&name.as_str()));
        let value = || option.value()?.parse::<Expr>();
        match name.as_str() {
            _ if classes > 1 => return Err(option.error("a tool has one effect class")),
            "crate" => tools = option.value()?.parse()?,
            "lookup" => lookup = Some(option.value()?.parse()?),
            "read_only" => settings.push(quote!(.effect(Effect::ReadOnly))),
            "stepwise" => settings.push(quote!(.effect(Effect::Stepwise))),
            "independent" => settings.push(quote!(.independent())),
            "keyed" => settings.push(value().map(|lifetime| quote!(.effect(Effect::Keyed { lifetime: #lifetime })))?),
            "timeout" => settings.push(value().map(|timeout| quote!(.timeout(#timeout)))?),
            _ => {
                return Err(
                    option.error("the options are read_only, keyed, lookup, stepwise, independent, timeout and crate")
                );
            }
        }
        Ok(())
    });
    parse_macro_input!(options with parser);
    let mut function = parse_macro_input!(function as ItemFn);
    let (mut fields, mut passed) = (Vec::new(), Vec::new());
    for input in &mut function.sig.inputs {
        let FnArg::Typed(parameter) = input else { return refuse(input, "a tool takes no `self`") };
        let (attributes, kind) = (std::mem::take(&mut parameter.attrs), &parameter.ty);
        match (&*parameter.pat, &**kind) {
            (_, Type::Path(kind)) if kind.path.segments.last().is_some_and(|last| last.ident == "Call") => {
                passed.push(quote!(_call))
            }
            (Pat::Ident(syn::PatIdent { ident, .. }), _) => {
                fields.push(quote!(#(#attributes)* #ident: #kind));
                passed.push(quote!(_arguments.#ident));
            }
            (pattern, _) => return refuse(pattern, "an argument needs a plain name"),
        }
    }
    let (docs, visibility) = (
        function.attrs.extract_if(.., |attribute| attribute.path().is_ident("doc")).collect::<Vec<_>>(),
        function.vis.clone(),
    );
    let line = |doc: &syn::Attribute| match &doc.meta {
        Meta::NameValue(syn::MetaNameValue { value: Expr::Lit(syn::ExprLit { lit: Lit::Str(line), .. }), .. }) => {
            line.value().trim().to_owned()
        }
        _ => String::new(),
    };
    let (name, description) = (function.sig.ident.clone(), docs.iter().map(line).collect::<Vec<_>>().join("\n"));
    let [serde, schemars] = ["serde", "schemars"].map(|name| format!("{}::{name}", tools.to_token_stream()));
    let (label, lookup) = (syn::ext::IdentExt::unraw(&name).to_string(), lookup.into_iter());
    let (adapter, passed) = (quote!(|_arguments: Arguments, _call: #tools::Call|), quote!(#(#passed),*));
    function.vis = syn::Visibility::Inherited;
    let expanded = quote! {
        #(#docs)*
        #visibility fn #name() -> impl #tools::Tool {
            #[allow(unused_imports)]
            use #tools::Effect;
            #[derive(#tools::serde::Deserialize, #tools::JsonSchema)]
            #[serde(crate = #serde)]
            #[schemars(crate = #schemars)]
            struct Arguments { #(#fields),* }
            #function
            #tools::FnTool::new(#label, #description, #adapter #name(#passed)) #(#settings)* #(.lookup(#adapter #lookup(#passed)))*
        }
    };
    expanded.into()
}

fn refuse(at: impl ToTokens, why: &str) -> TokenStream {
    Error::new_spanned(at, why).to_compile_error().into()
}
