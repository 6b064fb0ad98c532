//! The handwritten digits of Yann LeCun, Corinna Cortes and Christopher Burges.

use rayon::prelude::*;
use tare_core::Result;

use super::{array, idx};
use crate::data::{Dataset, Loader, Reader};

const SHAPE: [usize; 3] = [1, 28, 28];

/// MNIST: grey digits of `[1, 28, 28]` in ten classes, by Yann LeCun, Corinna Cortes and Christopher Burges
/// (CC BY-SA 3.0).
#[derive(Debug)]
#[non_exhaustive]
pub struct Mnist;

impl Mnist {
    /// The first 10,000 training and 2,000 test digits, which are part of the library.
    ///
    /// ```
    /// # use tare_nn::data as tare;
    /// let digits = tare::Mnist::sample()?;
    /// assert_eq!((digits.train_len(), digits.test_len(), digits.classes().len()), (10_000, 2_000, 10));
    /// # Ok::<(), tare_core::Error>(())
    /// ```
    pub fn sample() -> Result<Dataset> {
        Loader::new(SHAPE).noting(sample)
    }

    /// All 60,000 training and 10,000 test digits, fetched into the cache folder unless they are there already.
    /// [`Loader::download_mnist`] does the same with a mirror and progress.
    pub fn download() -> Result<Dataset> {
        Loader::new(SHAPE).download_mnist()
    }
}

pub fn sample(reader: &mut Reader) -> Result<Dataset> {
    static FILES: [(&str, &[u8]); 4] = [
        ("mnist-train", include_bytes!("../../../data/train-images-idx3-ubyte.gz")),
        ("mnist-train", include_bytes!("../../../data/train-labels-idx1-ubyte.gz")),
        ("mnist-test", include_bytes!("../../../data/t10k-images-idx3-ubyte.gz")),
        ("mnist-test", include_bytes!("../../../data/t10k-labels-idx1-ubyte.gz")),
    ];
    array::dataset(FILES.par_iter().map(|&(name, file)| idx::parse(name.into(), file)).collect(), reader)
}
