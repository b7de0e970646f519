//! Finds the route of a request.
//!
//! The method is chosen first, and the path is matched only against that method's routes. So a word in one method's paths
//! never hides a name in another's. Where two routes of one method fit, the one that has a word first wins.

use axum::http::Method;

use crate::table::Route;

pub(crate) struct Router {
    by_method: Vec<(Method, matchit::Router<Route>)>,
}

impl Router {
    pub(crate) fn new(routes: Vec<Route>) -> Self {
        let mut by_method = Vec::from(
            [Method::GET, Method::PUT, Method::POST, Method::DELETE].map(|method| (method, matchit::Router::new())),
        );
        for route in routes {
            let (_, paths) =
                by_method.iter_mut().find(|(method, _)| *method == route.method).expect("a table has these methods");
            paths.insert(route.path.to_string(), route).expect("no two rows have the same method and path");
        }
        Self { by_method }
    }

    /// `HEAD` is answered as `GET`.
    pub(crate) fn find(&self, method: &Method, path: &str) -> Option<&Route> {
        let wanted = if method == Method::HEAD { &Method::GET } else { method };
        let (_, paths) = self.by_method.iter().find(|(method, _)| method == wanted)?;
        paths.at(path).ok().map(|found| found.value)
    }

    /// The methods that have a route for `path`.
    pub(crate) fn methods_for(&self, path: &str) -> Vec<&str> {
        let methods = self.by_method.iter().map(|(method, _)| method);
        methods.filter(|method| self.find(method, path).is_some()).map(Method::as_str).collect()
    }
}
