//! The common math functions. They use the system's C library as jq does, because jaq's versions
//! differ in the last digit.

use jaq_core::RunPtr;
use jaq_core::native::{Filter, bome, unary, v};
use jaq_std::ValT as _;

use crate::jq::library::Metered;
use crate::jq::value::{Error, Val};

pub(super) fn functions() -> [Filter<RunPtr<Metered>>; 9] {
    [
        ("exp", v(0), |cv| bome(number(cv.1).map(|x| x.exp().into()))),
        ("exp2", v(0), |cv| bome(number(cv.1).map(|x| x.exp2().into()))),
        ("log", v(0), |cv| bome(number(cv.1).map(|x| x.ln().into()))),
        ("log2", v(0), |cv| bome(number(cv.1).map(|x| x.log2().into()))),
        ("log10", v(0), |cv| bome(number(cv.1).map(|x| x.log10().into()))),
        ("sin", v(0), |cv| bome(number(cv.1).map(|x| x.sin().into()))),
        ("cos", v(0), |cv| bome(number(cv.1).map(|x| x.cos().into()))),
        ("tan", v(0), |cv| bome(number(cv.1).map(|x| x.tan().into()))),
        ("pow", v(2), |mut cv| {
            cv.1 = cv.0.pop_var();
            unary(cv, |exponent, base| Ok(number(base)?.powf(number(exponent)?).into()))
        }),
    ]
}

fn number(value: Val) -> Result<f64, Error> {
    value.as_f64().ok_or_else(|| Error::typ(value, "a number"))
}
