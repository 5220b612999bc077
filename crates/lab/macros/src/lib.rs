//! The attributes that declare a test which runs in a sandbox. `farspan_lab` exports them.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Declares a test that runs in namespaces of its own.
///
/// The function may take one argument. The attribute then lists its values, and each becomes a test
/// in a module that has the function's name: `#[lab::test(Local, Relay(Http2))]` declares `local`
/// and `relay_http2`.
#[proc_macro_attribute]
pub fn test(cases: TokenStream, function: TokenStream) -> TokenStream {
    if cases.is_empty() {
        return wrap(function, "Own");
    }
    let name = name_of(&function);
    let mut module = format!("mod {name} {{ use super::*;");
    for case in cases.to_string().split(',').filter(|case| !case.trim().is_empty()) {
        let body = in_sandbox("Own", &format!("super::{name}({case})"));
        module += &format!("#[test] fn {}() {{ {body} }}", snake_case(case));
    }
    [function, parse(&(module + "}"))].into_iter().collect()
}

/// Declares a test whose sandbox has the machine's own root, as loading BPF or changing users needs.
#[proc_macro_attribute]
pub fn test_as_root(_: TokenStream, function: TokenStream) -> TokenStream {
    wrap(function, "Real")
}

/// Nests `function` in a test of the same name. Its tokens stay, so a panic names the right line.
fn wrap(function: TokenStream, root: &str) -> TokenStream {
    let name = name_of(&function);
    let body = [function, parse(&in_sandbox(root, &format!("{name}()")))].into_iter().collect();
    let mut test = parse(&format!("#[test] fn {name}()"));
    test.extend([TokenTree::Group(Group::new(Delimiter::Brace, body))]);
    test
}

fn in_sandbox(root: &str, call: &str) -> String {
    format!("farspan_lab::sandbox::test(farspan_lab::sandbox::Root::{root}, || {call});")
}

fn name_of(function: &TokenStream) -> String {
    let tokens = function.clone().into_iter().map(|token| token.to_string());
    tokens.skip_while(|token| token != "fn").nth(1).expect("a test is a function")
}

fn snake_case(expression: &str) -> String {
    let mut name = String::new();
    for character in expression.chars().filter(char::is_ascii_alphanumeric) {
        if character.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(character.to_ascii_lowercase());
    }
    name
}

fn parse(code: &str) -> TokenStream {
    code.parse().expect("the generated code is valid")
}
