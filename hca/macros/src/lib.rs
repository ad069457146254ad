//! An attribute that Ironband's own crates use. It is not part of the API.

use proc_macro::TokenStream;
use quote::quote;
use syn::{Error, FnArg, ItemFn, Pat, ReturnType, parse_macro_input, parse_quote};

/// `#[inline(never)]` for the body of an `async fn`, which that attribute does not reach.
///
/// Left alone, the compiler merges every future that is awaited in one place into its caller. The
/// few huge functions that result spill their registers and need long offsets, and take a fifth
/// more room. The future also holds its arguments once, where an `async fn`'s holds them twice.
///
/// It owns every argument until it ends or is dropped, as an `async fn`'s does, but drops
/// them from first to last.
#[proc_macro_attribute]
pub fn outline(_: TokenStream, function: TokenStream) -> TokenStream {
    let function = parse_macro_input!(function as ItemFn);
    expand(function).unwrap_or_else(|error| error.into_compile_error().into())
}

fn expand(mut function: ItemFn) -> Result<TokenStream, Error> {
    let signature = &mut function.sig;
    if signature.asyncness.take().is_none() {
        return Err(Error::new_spanned(signature, "expected an `async fn`"));
    }
    let arguments = signature.inputs.iter().map(|argument| match argument {
        FnArg::Receiver(receiver) => Ok(receiver.self_token.into()),
        FnArg::Typed(typed) if let Pat::Ident(name) = &*typed.pat => Ok(name.ident.clone()),
        FnArg::Typed(typed) => Err(Error::new_spanned(typed, "expected a plain name")),
    });
    let arguments = arguments.collect::<Result<Vec<syn::Ident>, _>>()?;
    let output = match &signature.output {
        ReturnType::Default => quote!(()),
        ReturnType::Type(_, output) => quote!(#output),
    };
    signature.output = parse_quote!(-> impl ::core::future::Future<Output = #output>);
    let statements = &function.block.stmts;
    *function.block = parse_quote!({
        #[inline(never)]
        async move {
            // Otherwise the block would take only the fields that it uses.
            #(_ = &#arguments;)*
            #(#statements)*
        }
    });
    Ok(quote!(#[allow(clippy::manual_async_fn)] #function).into())
}
